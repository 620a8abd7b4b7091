#!/usr/bin/env bash
# Fuzzes every C entry point: tests/fuzz.sh [CALLS [SEED]]
# Call number n is decided by the seed SEED + n, so `tests/fuzz.sh 1 SEED` repeats one.
# MIE_OPS_MAX_ISA chooses the instruction set as usual.
set -euo pipefail
cd "$(dirname "$0")/.."

# The dev profile is optimised, and keeps overflow checks and debug assertions on.
exec cargo run --quiet --locked --package mie-conformance --bin fuzz -- "${1:-1000000}" "${2:-0}"
