//! The checks of `kernels` on the portable instruction sets, which a process must choose before its first call.

use mie_conformance::{OPERATORS, check_kernel, in_own_process};

fn check_kernels_on(name: &str) {
    let variables = [("MIE_OPS_MAX_ISA", name), ("MIE_OPS_EXPECT_ISA", name), ("MIE_OPS_TEST_CASES", "30")];
    in_own_process(&variables, || OPERATORS.iter().for_each(check_kernel));
}

#[test]
fn four_lanes() {
    check_kernels_on("portable");
}

#[test]
fn sixteen_lanes() {
    check_kernels_on("portable16");
}
