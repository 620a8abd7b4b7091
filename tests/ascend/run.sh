#!/usr/bin/env bash
# Checks a wheel on the makers' torch_npu, which runs on the CANN stand-in, and our launches on the makers' own checks.
#
#   tests/ascend/run.sh WHEEL                  every set-up
#   tests/ascend/run.sh WHEEL PYTEST_ARGS...   the default set-up alone, as in: -k indexer
#   tests/ascend/run.sh WHEEL --bench          the host's overlap with torch_npu's task queue
#
# torch_npu refuses a PyTorch built for another accelerator, so PyTorch comes from conda-forge. TORCH_VERSION=2.13
# chooses a later pair.
set -euo pipefail

wheel=$(realpath "${1:?usage: tests/ascend/run.sh WHEEL [PYTEST_ARGS...]}")
shift
cd "$(dirname "$0")/../.."

torch_version=${TORCH_VERSION:-2.10}
case $torch_version in
2.10) torch_npu_version=2.10.0.post7 ;;
2.13) torch_npu_version=2.13.0 ;;
*) echo "TORCH_VERSION must be 2.10 or 2.13" >&2 && exit 2 ;;
esac
environment=$PWD/build/ascend/torch-$torch_version
python=$environment/bin/python
export MAKERS_FOLDER=$PWD/build/ascend/makers

pip() { "$python" -m pip --quiet --disable-pip-version-check "$@"; }
install() { pip install --no-deps --force-reinstall --no-compile --root-user-action=ignore "$@"; }

ready=$environment/.ready-$torch_npu_version
if [ ! -e "$ready" ]; then
  command -v micromamba >/dev/null || { echo "micromamba is needed: see mamba.readthedocs.io" >&2 && exit 1; }
  echo "Setting up PyTorch $torch_version with torch-npu $torch_npu_version in $environment"
  rm -rf "$environment"
  micromamba create --yes --quiet --prefix "$environment" --override-channels --channel conda-forge python=3.11 \
    "pytorch=$torch_version.*=cpu_generic*" pip numpy pyyaml protobuf packaging decorator psutil pytest
  install "torch-npu==$torch_npu_version"
  touch "$ready"
fi
install "$wheel"
cann=$(cargo run --quiet --locked --package cann_standin)
tests/ascend/makers/build.sh "$python" "$cann" "$MAKERS_FOLDER"

export TORCH_DEVICE_BACKEND_AUTOLOAD=0 MIE_OPS_ASCEND_KL_LOSS=vendor
unset MIE_OPS_ASCEND_INDEXER CANN_STANDIN_CHIP CANN_STANDIN_RELEASE TASK_QUEUE_ENABLE ASCEND_LAUNCH_BLOCKING
# Each process would otherwise compile torch_npu's Python sources again.
unset PYTHONDONTWRITEBYTECODE

check() {
  echo "== $1"
  "$python" -m pytest --quiet -c tests/ascend/pytest.ini --rootdir tests/ascend "${@:2}"
}

# with_cann PACKAGES COMMAND..
with_cann() {
  ASCEND_HOME_PATH=$cann ASCEND_OPP_PATH=$cann/opp ASCEND_CUSTOM_OPP_PATH=$1 \
    LD_LIBRARY_PATH=$cann/lib64:$environment/lib:$MAKERS_FOLDER/lib "${@:2}"
}

# The vendor packages named come before the three whose symbols clash with nothing.
on_standin() {
  local packages=()
  for vendor in $1 aie_ascendc hstu_forward_v1 hstu_backward_v1; do packages+=("$cann/opp/vendors/$vendor"); done
  with_cann "$(IFS=: && echo "${packages[*]}")" check "${@:2}"
}

if [ "${1:-}" = --bench ]; then
  with_cann "" "$python" tests/ascend/host_overlap.py
  exit
elif [ $# -gt 0 ]; then
  on_standin "" "Atlas A2" tests/ascend/npu "$@"
  exit
fi

operators=tests/ascend/npu/test_operators.py
wrappers=tests/ascend/npu/test_against_torch_npu.py
check "CPU tensors on PyTorch $torch_version, with no CANN" tests/ascend/test_older_torch.py
on_standin "" "Atlas A2" tests/ascend/npu
CANN_STANDIN_CHIP=Ascend950PR_9599 on_standin "" "Ascend 950" $operators $wrappers \
  -k "test_operators or on_the_950 or quantised_product"
older=$PWD/build/ascend/without_grouped_v5
rm -rf "$older" && cargo run --quiet --locked --package cann_standin "$older" aclnnGroupedMatmulV5 >/dev/null
cann=$older on_standin "" "A CANN without GroupedMatmulV5" $wrappers -k experts
on_standin vllm_ascend "Behind a package with two of CANN's operators" $operators -k "indexer or sparse_flash"
MIE_OPS_ASCEND_INDEXER=mindie on_standin custom_transformer "MindIE's indexer" $operators -k indexer
MIE_OPS_ASCEND_INDEXER=mindspeed on_standin mindspeed "MindSpeed's indexer" $operators -k indexer
TASK_QUEUE_ENABLE=2 on_standin "" "The deeper task queue" tests/ascend/npu/test_streams.py
with_cann "$MAKERS_FOLDER/vllm_ascend:$MAKERS_FOLDER/mindiesd" check "The makers' checks" tests/ascend/makers
echo "== The makers' checks, through the C ABI"
cargo test --quiet --locked --workspace --test launch -- --ignored --nocapture
