#!/usr/bin/env bash
# Installs a wheel beside vLLM, in an environment of its own, and runs a command there.
#
#   tests/vllm/run.sh WHEEL pytest tests/vllm
#
# This is vLLM's PyPI wheel, less the packages that only a GPU needs. The first run takes a few minutes and 6 GB.
set -euo pipefail
[[ $# -ge 2 ]] || { echo "usage: $0 WHEEL COMMAND..." >&2 && exit 2; }
wheel=$(realpath "$1")
shift
cd "$(dirname "$0")/../.."

vllm_version=0.36.0
export VIRTUAL_ENV=$PWD/build/vllm
export PATH=$VIRTUAL_ENV/bin:$PATH UV_SYSTEM_CERTS=1
unset PYTHONDONTWRITEBYTECODE PYTHONPATH

ready=$VIRTUAL_ENV/.ready-$(cat "$0" tests/vllm/rig/build_kernels.py | cksum | cut -d' ' -f1)
if [ ! -e "$ready" ]; then
  echo "Setting up vLLM $vllm_version in $VIRTUAL_ENV"
  python3 -m venv --clear "$VIRTUAL_ENV"
  pip install --quiet --disable-pip-version-check uv unearth
  # pip would start to build the sdist that it downloads.
  sources=$VIRTUAL_ENV/sources
  unearth "vllm==$vllm_version" --no-binary --download "$sources" >/dev/null
  tar -xzf "$sources"/vllm-*.tar.gz -C "$sources" --strip-components=1 --wildcards '*/csrc' '*/requirements'
  uv pip install --quiet -r "$sources/requirements/common.txt" torch==2.14.0 torchvision numba==0.65.0 \
    setuptools==78.1.1 pytest
  uv pip install --quiet --no-deps "vllm==$vllm_version"
  python tests/vllm/rig/build_kernels.py "$sources" "$VIRTUAL_ENV/lib/vllm_kernels.so"
  touch "$ready"
fi
uv pip install --quiet --reinstall --no-deps "$wheel"

# No telemetry, no hub, and no address but the loopback.
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1
export VLLM_HOST_IP=127.0.0.1 VLLM_LOOPBACK_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export VLLM_CACHE_ROOT=$VIRTUAL_ENV/cache PYTHONPATH=$PWD/tests/vllm/rig:$PWD/examples
exec "$@"
