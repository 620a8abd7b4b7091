#!/usr/bin/env bash
# Usage: run.sh WHEEL [--isolated]. Installs mie_ops in each way that pip offers, and uses it from outside the checkout.
#
# Each way gets a new environment that borrows PyTorch and the build tools from `python`. --isolated adds the builds
# with pip's default isolation, which are slow: each downloads and unpacks a PyTorch of its own.
set -euo pipefail
[[ -f ${1:-} && ($# == 1 || ($# == 2 && $2 == --isolated)) ]] || { echo "usage: $0 WHEEL [--isolated]" >&2 && exit 2; }
wheel=$(realpath "$1")
cd "$(dirname "$0")/../.."
checkout=$PWD
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
CARGO_TARGET_DIR=$(realpath --canonicalize-missing "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR PIP_DISABLE_PIP_VERSION_CHECK=1
unset PYTHONPATH PYTHONOPTIMIZE

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
environment=$work/environment

# try SOURCES PIP_ARGUMENT..: installs, and checks that the Python files come from under SOURCES.
try() {
  local sources=$1 site
  shift
  echo "== pip install $*"
  python -m venv --clear --without-pip "$environment"
  site=$(echo "$environment"/lib/python*/site-packages)
  python -c 'import sys; print(*(p for p in sys.path if p.endswith("-packages")), sep="\n")' >"$site/borrowed.pth"
  "$environment/bin/python" -m pip install --quiet --no-deps --ignore-installed "$@"
  "$environment/bin/python" "$checkout/tests/install/check.py" "$version" "$sources"
}

python tests/install/contents.py "$wheel"
cd "$work"

# The files as they are now, committed or not, and nothing that git ignores.
git init --quiet --bare repository.git
snapshot() { git --git-dir="$work/repository.git" --work-tree="$checkout" -c user.name=test -c user.email= "$@"; }
snapshot add --all "$checkout"
snapshot -c commit.gpgsign=false commit --quiet --no-verify --message snapshot
url=git+file://$work/repository.git
# pip's clone holds the sources that cargo has just built. With old dates, it does not build them again.
mkdir hooks
printf '#!/bin/sh\ngit ls-files -z | xargs -0 touch --date=2000-01-01\n' >hooks/post-checkout
chmod +x hooks/post-checkout
export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=core.hooksPath GIT_CONFIG_VALUE_0=$work/hooks

try "$environment" "$wheel"
try "$environment" --no-build-isolation "$checkout"
try "$checkout/torch_shim/python" --no-build-isolation --editable "$checkout"
if (($# == 2)); then
  try "$environment" "$checkout"
  try "$environment" "$url"
fi
try "$environment" --no-build-isolation "$url"
echo "Every install works."
