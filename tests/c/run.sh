#!/usr/bin/env bash
# Installs mie_ops with CMake alone, as a C or C++ user would, and tests it from the outside.
# Usage: run.sh [quick|full]. The full set has all that the quick one leaves out.
set -euo pipefail
cd "$(dirname "$0")/../.."
set=${1:-quick}
work=$PWD/build/c/$set
prefix=$work/prefix
cc=${CC:-cc}
unset LD_LIBRARY_PATH

fail() {
  echo "$0: $*" >&2
  exit 1
}

# Shows a command's output only if it fails.
quietly() { "$@" >"$work/last.log" 2>&1 || fail "$(cat "$work/last.log")"$'\n'"failed: $*"; }

uses_shared_library() { [[ $(readelf --dynamic "$1") == *'[libmie_ops.so.1]'* ]]; }

[[ $set == quick || $set == full ]] || fail "usage: run.sh [quick|full]"
rm -rf "$work"
mkdir -p "$work"

echo "== install without Python, then move the result"
quietly cmake -S . -B "$work/library" --no-warn-unused-cli -DCMAKE_DISABLE_FIND_PACKAGE_Python=ON \
  -DCMAKE_INSTALL_PREFIX="$work/first"
cmake --build "$work/library"
quietly cmake --install "$work/library"
mv "$work/first" "$prefix"

quietly cmake -S tests/c -B "$work/tests" -DCMAKE_PREFIX_PATH="$prefix" -DCMAKE_BUILD_TYPE= -DCMAKE_CXX_FLAGS=-Og

echo "== the released ABI"
tests/abi/run.sh "$prefix" "$work/abi" "$set"

if [[ $set == quick ]]; then
  echo "== calls through find_package"
  quietly cmake --build "$work/tests" --parallel "$(nproc)" --target calls wrapper
  "$work/tests/calls"
  "$work/tests/wrapper"
  # The client must call every operator.
  diff <(grep -oP 'MIE_OPERATOR\(\Kmie_\w+, \d' include/mie_ops.hpp | sort) \
    <(grep -oP ' RUN\(\Kmie_\w+, \d' tests/abi/client.c | sort) || fail "tests/abi/client.c lacks an operator"
  echo "The quick C and C++ tests passed."
  exit
fi

echo "== find_package, shared and static"
quietly cmake --build "$work/tests" --parallel "$(nproc)"
for program in answers threads answers_static threads_static; do
  "$work/tests/$program" || fail "$program failed"
done
uses_shared_library "$work/tests/answers" && ! uses_shared_library "$work/tests/answers_static" ||
  fail "a target linked the wrong kind of library"
for isa in portable16 portable avx2 avx512 avx512bf16; do
  (ulimit -s 64 && env -i MIE_OPS_MAX_ISA=$isa "$work/tests/answers") >/dev/null || fail "$isa needs more stack than documented"
done

echo "== pkg-config, shared and static"
command -v pkg-config >/dev/null || fail "pkg-config is needed"
export PKG_CONFIG_PATH=$prefix/lib/pkgconfig
strict=(-pedantic-errors -Wall -Wextra -Werror $(pkg-config --cflags mie_ops))
calls=(-std=c99 "${strict[@]}" -DPACKAGE_VERSION="\"$(pkg-config --modversion mie_ops)\"" tests/c/calls.c)
static_libraries=$(pkg-config --static --libs mie_ops)
"$cc" "${calls[@]}" -o "$work/calls" $(pkg-config --libs mie_ops)
"$cc" "${calls[@]}" -o "$work/calls_static" ${static_libraries/-lmie_ops/-l:libmie_ops.a}
"$work/calls"
"$work/calls_static"

echo "== the programs in docs/c-api.md"
for compiler in "c $cc -std=c99" "cpp ${CXX:-c++} -std=c++17"; do
  language=${compiler%% *}
  sed -n "/^\`\`\`$language\$/,/^\`\`\`\$/{//!p}" docs/c-api.md >"$work/manual.$language"
  ${compiler#* } "${strict[@]}" "$work/manual.$language" -o "$work/manual" $(pkg-config --libs mie_ops)
  [[ $("$work/manual") == "best keys: 1 0" ]] || fail "the $language example is wrong"
done

echo "== examples/server"
"$work/tests/server/server" --requests 3 --context 2500 --steps 8 --threads 3

echo "== Valgrind"
if command -v valgrind >/dev/null; then
  # The pool's threads live as long as the process, so what they hold is at most "possibly lost".
  for program in answers calls threads wrapper; do
    valgrind --quiet --error-exitcode=1 --exit-on-first-error=yes --leak-check=full --show-leak-kinds=definite,indirect \
      --errors-for-leak-kinds=definite,indirect "$work/tests/$program" || fail "$program is not clean under Valgrind"
  done
elif [[ ${CI:-} == true ]]; then
  fail "Valgrind is needed in CI"
else
  echo "skipped: it is not installed"
fi
echo "The other C and C++ tests passed."
