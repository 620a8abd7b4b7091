//! Every operator against its reference, on the instruction set in use. Small enough for an emulator.
//!
//! `MIE_OPS_TEST_CASES` sets the cases per operator, and `MIE_OPS_EXPECT_ISA` names the instruction set that must run.

use mie_conformance::{OPERATORS, Operator, check_fast_precision, check_instruction_set, check_kernel};

macro_rules! test_each {
    ($($name:ident)*) => {
        const _: () = assert!([$(stringify!($name)),*].len() == OPERATORS.len());
        $(
            #[test]
            fn $name() {
                check_kernel(Operator::named(stringify!($name)));
            }
        )*
    };
}

test_each! {
    npu_lightning_indexer lightning_indexer lightning_indexer_grad
    sliding_window_attention sparse_window_attention npu_sparse_flash_attention
    la la_preprocess rainfusionattention sparse_block_estimate ada_block_sparse_attention block_sparse_attention
    adaln adaln_v2 layernorm
    sparse_flash_mla norm_rope_cache npu_rms_norm npu_rotary_mul compressor attention attention_backward
    hstu_attention hstu_attention_backward
    npu_sparse_flash_attention_grad sparse_flash_mla_grad npu_block_sparse_attention_backward
    npu_sparse_lightning_indexer_grad_kl_loss npu_dense_lightning_indexer_grad_kl_loss
}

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
