//! The checks of `kernels` on each named instruction set, which a process must choose before its first call.

use mie_conformance::{OPERATORS, check_instruction_set, check_kernel, in_own_process, weights, with_weight_checks};

macro_rules! call_each {
    ($($name:ident,)*) => {
        $(weights::$name();)*
    };
}

fn check_kernels_on(name: &str) {
    // `kernels` has covered the default, so one case shows that its name selects it.
    let cases = if check_instruction_set() == name { "1" } else { "30" };
    let variables = [("MIE_OPS_MAX_ISA", name), ("MIE_OPS_EXPECT_ISA", name), ("MIE_OPS_TEST_CASES", cases)];
    in_own_process(&variables, || {
        OPERATORS.iter().for_each(check_kernel);
        with_weight_checks!(call_each);
    });
}

#[test]
fn four_lanes() {
    check_kernels_on("portable");
}

#[test]
fn sixteen_lanes() {
    check_kernels_on("portable16");
}

/// Runs a set wherever the CPU has it, since the default is only one of them. Elsewhere a lesser one must be chosen.
macro_rules! where_detected {
    ($($name:ident: $feature:tt),+) => {$(
        #[cfg(target_arch = "x86_64")]
        #[test]
        fn $name() {
            if is_x86_feature_detected!($feature) {
                return check_kernels_on(stringify!($name));
            }
            in_own_process(&[("MIE_OPS_MAX_ISA", stringify!($name))], || {
                assert_ne!(check_instruction_set(), stringify!($name));
            });
        }
    )+};
}
where_detected!(avx2: "avx2", avx512: "avx512vl", avx512bf16: "avx512bf16");
