#!/usr/bin/env bash
# Fuzzes every C entry point: tests/fuzz.sh [CALLS [SEED]]
# Call number n is decided by the seed SEED + n, so `tests/fuzz.sh 1 SEED` repeats one.
# MIE_OPS_MAX_ISA chooses the instruction set as usual.
set -euo pipefail
cd "$(dirname "$0")/.."

# The dev profile is optimised, and keeps overflow checks and debug assertions on.
# With --package in place of --workspace, cargo would pick other features and compile the kernels again.
cargo build --quiet --locked --workspace --bin fuzz
exec "${CARGO_TARGET_DIR:-target}/debug/fuzz" "${1:-1000000}" "${2:-0}"
