# What the scripts here share. Sourced, from the root of the checkout.

work=$PWD/build/isa
mkdir -p "$work"

fail() {
  echo "$0: $*" >&2
  exit 1
}

as_root() {
  if [[ $EUID == 0 ]]; then "$@"; else sudo "$@"; fi
}

# Installs whichever of the named Debian packages are missing.
need_packages() {
  local package missing=()
  for package; do
    [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Builds the tests and sets `binaries` to their paths. A native build is the workspace's, which `make test` then reuses;
# cargo options make it a cross build, of only the packages that need no C++.
build_tests() {
  local messages options=(--workspace)
  (($# == 0)) || options=("$@" --package=mie-{simd,tile,cpu,conformance})
  messages=$(cargo test --locked --no-run --lib --test kernels --message-format=json-render-diagnostics "${options[@]}")
  mapfile -t binaries < <(grep -o '"executable":"[^"]*"' <<<"$messages" | cut -d'"' -f4 |
    grep -E '/(mie_simd|mie_tile|mie_cpu|kernels)-')
  ((${#binaries[@]} == 4)) || fail "expected mie_simd, mie_tile, mie_cpu and kernels, but cargo built: ${binaries[*]}"
}

# check_log LOG [RUNNER..]: every test that the binaries list passed in LOG. A stray filter would pass with none.
check_log() {
  local log=$1 binary listed=0 count passed test
  shift
  for binary in "${binaries[@]}"; do
    count=$("$@" "$binary" --list | grep -c ': test$') || fail "$binary has no tests"
    listed=$((listed + count))
  done
  passed=$(awk '/^test result: ok\./ { passed += $4 } END { print passed + 0 }' "$log")
  ((passed == listed)) || fail "$passed of $listed tests passed; see $log"
  for test in the_best_is_the_expected_one the_expected_instruction_set_runs; do
    grep -qF "$test ... ok" "$log" || fail "$test did not confirm the instruction set; see $log"
  done
  echo "$MIE_OPS_EXPECT_ISA: all $listed tests passed"
}
