#!/usr/bin/env bash
# Checks a wheel on the makers' torch_npu, which runs on the CANN stand-in.
#
#   tests/ascend/run.sh WHEEL                  every set-up
#   tests/ascend/run.sh WHEEL PYTEST_ARGS...   the default set-up alone, as in: -k indexer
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
mindiesd_version=3.1.0
environment=$PWD/build/ascend/torch-$torch_version
python=$environment/bin/python
export MINDIESD_WHEEL_FOLDER=$PWD/build/ascend/mindiesd-$mindiesd_version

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
# Only its headers are read.
compgen -G "$MINDIESD_WHEEL_FOLDER/*.whl" >/dev/null ||
  pip download --no-deps --only-binary=:all: --dest "$MINDIESD_WHEEL_FOLDER" "mindiesd==$mindiesd_version"
install "$wheel"
cann=$(cargo run --quiet --locked --package cann_standin)

export TORCH_DEVICE_BACKEND_AUTOLOAD=0
unset MIE_OPS_ASCEND_INDEXER CANN_STANDIN_CHIP TASK_QUEUE_ENABLE ASCEND_LAUNCH_BLOCKING
# Each process would otherwise compile torch_npu's Python sources again.
unset PYTHONDONTWRITEBYTECODE

check() {
  echo "== $1"
  "$python" -m pytest --quiet -c tests/ascend/pytest.ini --rootdir tests/ascend "${@:2}"
}

# The vendor packages named come before the three whose symbols clash with nothing.
on_standin() {
  local packages=()
  for vendor in $1 aie_ascendc hstu_forward_v1 hstu_backward_v1; do packages+=("$cann/opp/vendors/$vendor"); done
  ASCEND_HOME_PATH=$cann ASCEND_OPP_PATH=$cann/opp ASCEND_CUSTOM_OPP_PATH=$(IFS=: && echo "${packages[*]}") \
    LD_LIBRARY_PATH=$cann/lib64:$environment/lib check "${@:2}"
}

if [ $# -gt 0 ]; then
  on_standin "" "Atlas A2" tests/ascend/npu "$@"
  exit
fi

operators=tests/ascend/npu/test_operators.py
check "CPU tensors on PyTorch $torch_version, with no CANN" tests/ascend/test_older_torch.py
on_standin "" "Atlas A2" tests/ascend/npu
CANN_STANDIN_CHIP=Ascend950PR_9599 on_standin "custom_transformer old_aie_ascendc" \
  "Ascend 950, behind vendor packages that reuse stock names" $operators
MIE_OPS_ASCEND_INDEXER=mindie on_standin custom_transformer "MindIE's indexer" $operators -k indexer
MIE_OPS_ASCEND_INDEXER=mindspeed on_standin mindspeed "MindSpeed's indexer" $operators -k indexer
TASK_QUEUE_ENABLE=2 on_standin "" "The deeper task queue" tests/ascend/npu/test_streams.py
