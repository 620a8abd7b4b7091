//! Every operator against its reference, on the instruction set in use. Small enough for an emulator.
//!
//! `MIE_OPS_TEST_CASES` sets the cases per operator, and `MIE_OPS_EXPECT_ISA` names the instruction set that must run.

use mie_conformance::{
    Operator, check_fast_precision, check_instruction_set, check_kernel, with_operators, with_weight_checks,
};

macro_rules! test_each {
    ($($name:ident: $family:ident,)*) => {
        $(
            #[test]
            fn $name() {
                check_kernel(Operator::named(stringify!($name)));
            }
        )*
    };
}

with_operators!(test_each);

macro_rules! test_weights {
    ($($name:ident,)*) => {
        mod weights {
            $(
                #[test]
                fn $name() {
                    mie_conformance::weights::$name();
                }
            )*
        }
    };
}

with_weight_checks!(test_weights);

#[test]
fn fast_precision_rounds_weights_where_there_is_a_bf16_product() {
    let has_pairs = check_instruction_set().ends_with("16");
    let names = ["la", "block_sparse_attention", "ada_block_sparse_attention", "npu_sparse_flash_attention"];
    let differing: usize = names.map(|name| check_fast_precision(Operator::named(name))).iter().sum();
    assert_eq!(differing > 0, has_pairs);
}

#[test]
fn the_expected_instruction_set_runs() {
    check_instruction_set();
}
