#!/usr/bin/env bash
# Usage: run.sh PREFIX WORK quick|full. `quick` holds an installed mie_ops to the header in baseline/. `full` gives each
# of those checks incompatible changes, and it must notice every one.
set -euo pipefail
export LC_ALL=C
here=$(cd "$(dirname "$0")" && pwd)
prefix=$(realpath "$1")
work=$2
mkdir -p "$work/changed"
cc=${CC:-cc}

header=$prefix/include/mie_ops.h
baseline=$here/baseline/mie_ops.h

# Source written for any release means the same with the header in folder $1.
check_header() { awk -f "$here/compatible.awk" "$baseline" | "$cc" -std=c11 -fsyntax-only -I"$1" -x c -; }

functions() { grep -v '^ *\(/\?\*\|typedef\)' "$@" -h | grep -oP '\bmie_\w+(?=\()' | sort -u; }
none() { [[ -z $2 ]] || { echo "$1:" $2 && return 1; }; }

# Each constant, function and field of the header in folder $1 is in the baseline.
pins() { awk -f "$here/compatible.awk" "$1" | grep -oP '"(the offset of )?\K[\w.]+(?= changed")' | sort -u; }
check_frozen() { none "run tests/abi/refresh.py; not frozen" "$(comm -23 <(pins "$1/mie_ops.h") <(pins "$baseline"))"; }

# A program compiled with the header in folder $1 works with the installed library.
check_client() {
  "$cc" -std=c99 -I"$1" "$here/client.c" -o "$work/client" -L"$prefix/lib" -Wl,-rpath,"$prefix/lib" \
    -lmie_ops -lm && "$work/client"
}

dynamic() { readelf --dynamic "$1" | sed -n "s/.*($2).*\[\(.*\)\]/\1/p"; }

# Library $1 exports what the headers declare and nothing else, has the soname, and needs only the C runtime.
check_symbols() {
  nm --dynamic --defined-only --format=just-symbols "$1" | sort >"$work/exported"
  none "lost" "$(functions "$baseline" "$header" | comm -23 - "$work/exported")" &&
    none "not in the header" "$(functions "$header" | comm -13 - "$work/exported")" &&
    none "wrong soname" "$(grep -vx '<libmie_ops\.so\.1>' <<<"<$(dynamic "$1" SONAME)>")" &&
    none "needs" "$(dynamic "$1" NEEDED | grep -vE '^(lib(c|m|dl|rt|pthread|gcc_s)\.so|ld-linux)')"
}

if [[ $3 == quick ]]; then
  check_header "$prefix/include"
  check_frozen "$prefix/include"
  check_client "$here/baseline"
  check_symbols "$prefix/lib/libmie_ops.so.1"
  echo "The header matches the baseline, and the library exports its $(functions "$header" | wc -l) functions."
  exit
fi

# must_fail WORDS COMMAND..: the command fails, and for that reason.
must_fail() {
  local words=$1 output
  shift
  if output=$("$@" 2>&1) || [[ $output != *"$words"* ]]; then
    printf '%s\n' "$output" "$0: '$*' should have failed with '$words'" >&2
    exit 1
  fi
}

# changed HEADER SED COMMAND: runs the command on a folder that holds the edited header.
changed() {
  sed -e "$2" "$1" >"$work/changed/mie_ops.h"
  ! cmp -s "$1" "$work/changed/mie_ops.h" || { echo "the edit matches nothing" && return 1; }
  "$3" "$work/changed"
}

append='s/^} mie_la_args;/  int64_t appended;\n&/'
changed "$header" "$append" check_header
must_fail 'offset of mie_la_args.head_num' changed "$header" 's/^  int64_t head_num;/  int64_t inserted;\n&/' check_header
must_fail 'type of mie_la_args.keep_prob' changed "$header" 's/double keep_prob/int64_t keep_prob/' check_header
must_fail 'size of mie_tensor' changed "$header" 's/^} mie_tensor;/  int64_t appended;\n&/' check_header
must_fail 'MIE_UNSUPPORTED changed' changed "$header" 's/MIE_UNSUPPORTED 2/MIE_UNSUPPORTED 7/' check_header
must_fail 'conflicting types' changed "$header" 's/mie_operator_name(size_t/mie_operator_name(int32_t/' check_header
must_fail 'conflicting types' changed "$header" 's/void \*state, size_t index/void *state, int index/' check_header
must_fail 'mie_cpu_isa' changed "$header" '/mie_cpu_isa(/d' check_header
must_fail 'MIE_UNSET changed' changed "$header" 's/MIE_UNSET -1/MIE_UNSET 2/' check_header
must_fail 'not frozen: mie_la_args.appended' changed "$header" "$append" check_frozen
must_fail 'not frozen: MIE_NEW' changed "$header" 's/^#define MIE_OK .*/&\n#define MIE_NEW 1/' check_frozen
must_fail 'not frozen: mie_new' changed "$header" 's/^uint32_t mie_abi_version.*/&\nvoid mie_new(void);/' check_frozen

# To the client, a header that the library does not match is the same as a library that has changed.
swap='/struct mie_adaln_args {/,/^}/ { s/\*shift;/*was;/; s/\*scale;/*shift;/; s/\*was;/*scale;/ }'
must_fail 'failed: F32' changed "$baseline" "$swap" check_client
must_fail 'failed: !memcmp' changed "$baseline" 's/MIE_LAYOUT_PA_BSND 2/MIE_LAYOUT_PA_BSND 5/' check_client

# A struct may grow, but not shrink.
compile_client() { "$cc" -std=c99 -fsyntax-only -I"$1" "$here/client.c"; }
changed "$header" "$append; s/^} mie_context;/  int64_t appended;\n&/" compile_client
must_fail 'released_size' changed "$baseline" '/ impl_mode;/d' compile_client

# look_alike SED OPTION..: checks a library of empty functions, whose source has been edited.
look_alike() {
  functions "$header" | sed 's/.*/void &(void) {}/' | sed -e "$1" |
    "$cc" -x c - -shared -o "$work/look_alike.so" -Wl,-soname,libmie_ops.so.1,--no-as-needed "${@:2}" &&
    check_symbols "$work/look_alike.so"
}

look_alike ''
must_fail 'lost: mie_la_init' look_alike '/ mie_la_init(/d'
must_fail 'not in the header: helper' look_alike '$a void helper(void) {}'
must_fail 'wrong soname' look_alike '' -Wl,-soname,libmie_ops.so.2
must_fail 'needs: libstdc++' look_alike '' -lstdc++
echo "The checks noticed every incompatible change."
