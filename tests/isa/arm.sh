#!/usr/bin/env bash
# Runs the kernel tests on NEON: natively on Arm, and elsewhere under qemu-user.
# The cross build uses the oldest Rust that Cargo.toml allows, and so proves that version too.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/isa/common.sh

export MIE_OPS_EXPECT_ISA=neon
unset MIE_OPS_MAX_ISA
runner=()

if [[ $(uname -m) == aarch64 ]]; then
  build_tests
else
  target=aarch64-unknown-linux-gnu
  version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
  toolchain=$work/rust-$version
  need_packages qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
  if [[ ! -e $toolchain/.ready ]]; then
    command -v micromamba >/dev/null || fail "micromamba is needed, to fetch Rust $version for $target"
    rm -rf "$toolchain"
    micromamba create --quiet --yes --prefix "$toolchain" --channel conda-forge \
      "rust=$version.0" "rust-std-$target=$version.0"
    touch "$toolchain/.ready"
  fi
  export PATH=$toolchain/bin:$PATH CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
  [[ $(rustc --version) == "rustc $version."* ]] || fail "$(command -v rustc) is not Rust $version"
  build_tests --target $target --target-dir "$work/arm"
  # Armv8.0, so that any later instruction is a fault.
  runner=(qemu-aarch64 -cpu cortex-a72 -L /usr/aarch64-linux-gnu)
  export MIE_OPS_TEST_CASES=${MIE_OPS_TEST_CASES:-15}
fi

for binary in "${binaries[@]}"; do
  "${runner[@]}" "$binary"
done | tee "$work/arm.log"
check_log "$work/arm.log" "${runner[@]}"

# The dot-product instruction came with Armv8.2.
if ((${#runner[@]})); then
  for binary in "${binaries[@]}"; do
    "${runner[@]/cortex-a72/neoverse-n1}" "$binary" integer_products lightning_indexer
  done | tee "$work/arm-dot.log"
  grep -q 'ran NeonDot' "$work/arm-dot.log" || fail "the dot-product instruction did not run"
fi
