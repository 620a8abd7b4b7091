#!/usr/bin/env bash
# Usage: build.sh PYTHON CANN FOLDER. Makes the makers' packages loadable on the stand-in that is installed at CANN.
#
# FOLDER/mindiesd, FOLDER/vllm_ascend, their later_ releases and FOLDER/renamed become entries for
# ASCEND_CUSTOM_OPP_PATH, and FOLDER/lib goes after the stand-in's on LD_LIBRARY_PATH. The packages are under CANN's
# licence, so they are downloaded and never committed.
set -euo pipefail
export LC_ALL=C
python=$1 cann=$2
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$3" && cd "$3"

# fetch NAME REQUIREMENT PATH: links NAME to the package at PATH in that wheel.
fetch() {
  local wheel=wheels/$2
  if [ ! -d "$wheel/$3" ]; then
    "$python" -m pip --quiet --disable-pip-version-check download --no-deps --only-binary=:all: --dest "$wheel" "$2"
    "$python" -m zipfile --extract "$wheel"/*.whl "$wheel"
  fi
  ln -sfn "$wheel/$3" "$1"
}
fetch mindiesd mindiesd==3.1.0 mindiesd/ops/vendors/aie_ascendc
fetch vllm_ascend vllm-ascend==0.23.0 vllm_ascend/_cann_ops_custom/vendors/custom_transformer
fetch later_mindiesd mindiesd==3.4.1 mindiesd/ops/vendors/aie_ascendc
fetch later_vllm_ascend vllm-ascend==0.35.0rc1 vllm_ascend/_cann_ops_custom/vendors/custom_transformer
binaries=({,later_}{mindiesd,vllm_ascend}/{op_api/lib/libcust_opapi.so,op_impl/ai_core/tbe/op_tiling/liboptiling.so})

rm -rf lib && mkdir lib && cd lib
flags=(-std=c++20 -Wall -Wextra -Werror -Wno-missing-field-initializers -fPIC -I"$here/../../rust/cann_standin/cpp")
"${CXX:-g++}" "${flags[@]}" -c "$here"/*.cpp
binaries=("${binaries[@]/#/../}")

# The packages bind every import as they load, those of other operators too. What we do not provide aborts by name,
# except the hand-written wrappers' profiling, dumps and caches, which do nothing.
ignored='OpDfxGuard|Phase1|ThreadLocal|IsDumpEnabled|Cache|ToBuf|ReportErrorMessageInner'
{ nm --defined-only --just-symbols ./*.o && nm --dynamic --defined-only --just-symbols "$cann"/lib64/*.so &&
  nm --dynamic --defined-only --just-symbols --without-symbol-versions \
    "$("${CXX:-g++}" -print-file-name=libstdc++.so)" "$("${CXX:-g++}" -print-file-name=libc.so.6)"; } >provided
readelf --wide --dyn-syms "${binaries[@]}" | awk -v ignored="$ignored" '
  BEGIN { print "#include <stdio.h>\n#include <stdlib.h>" }
  NR == FNR { provided[$1]; next }
  $7 != "UND" || $5 != "GLOBAL" || $8 ~ /@/ || $8 in provided { next }
  { provided[$8] }
  $4 == "TLS" { print "__thread char " $8 "[16384];"; next }
  $4 == "OBJECT" { print "char " $8 "[256];"; next }
  $8 ~ ignored { print "long " $8 "(void) { return 0; }"; next }
  { print "void " $8 "(void) { fputs(\"" $8 " is not modelled\\n\", stderr); abort(); }" }' provided - >unmodelled.c
"${CC:-gcc}" -fPIC -c unmodelled.c
"${CXX:-g++}" -shared -Wl,--no-as-needed,--no-undefined -o libmakers_host.so ./*.o -L"$cann/lib64" -lnnopbase -lascendcl

# Each further library that they name is an empty one that loads ours.
for name in $(readelf --dynamic "${binaries[@]}" | sed -n 's/.*(NEEDED).*\[\(.*\.so\)\]/\1/p' | sort -u); do
  [ -e "$cann/lib64/$name" ] || "${CC:-gcc}" -shared -x c /dev/null -Wl,--no-as-needed -L. -lmakers_host -o "$name"
done

# Our own package, which has CANN's prototypes and so its headers.
mkdir -p ../renamed/op_api/lib && ln -sfn "$cann/include" ../renamed/op_api/include
"${CXX:-g++}" "${flags[@]}" -shared -o ../renamed/op_api/lib/libcust_opapi.so "$here"/renamed/*.cpp \
  -L. -lmakers_host -L"$cann/lib64" -lnnopbase
