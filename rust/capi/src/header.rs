//! The committed header must be what cbindgen makes of this crate. `make header` rewrites it.

use std::path::Path;

use crate::*;

const DECLARATIONS: &[&str] = &[
    mie_ada_block_sparse_attention_args::SOURCE,
    mie_block_sparse_attention_args::SOURCE,
    mie_sparse_block_estimate_args::SOURCE,
    mie_hstu_attention_args::SOURCE,
    mie_hstu_attention_backward_args::SOURCE,
    mie_npu_lightning_indexer_args::SOURCE,
    mie_lightning_indexer_args::SOURCE,
    mie_lightning_indexer_grad_args::SOURCE,
    mie_la_args::SOURCE,
    mie_la_preprocess_args::SOURCE,
    mie_adaln_args::SOURCE,
    mie_layernorm_args::SOURCE,
    mie_rainfusionattention_args::SOURCE,
    mie_npu_sparse_flash_attention_args::SOURCE,
    mie_sliding_window_attention_args::SOURCE,
    mie_sparse_window_attention_args::SOURCE,
    mie_sparse_flash_mla_args::SOURCE,
    mie_norm_rope_cache_args::SOURCE,
    mie_npu_rms_norm_args::SOURCE,
    mie_npu_rotary_mul_args::SOURCE,
    mie_compressor_args::SOURCE,
    mie_attention_args::SOURCE,
    mie_npu_sparse_flash_attention_grad_args::SOURCE,
    mie_sparse_flash_mla_grad_args::SOURCE,
    mie_npu_block_sparse_attention_backward_args::SOURCE,
    mie_npu_sparse_lightning_indexer_grad_kl_loss_args::SOURCE,
    mie_npu_dense_lightning_indexer_grad_kl_loss_args::SOURCE,
    mie_attention_backward_args::SOURCE,
];

#[test]
fn committed_header_is_current() {
    let (root, expanded) = (Path::new(env!("CARGO_MANIFEST_DIR")), Path::new(env!("OUT_DIR")).join("operators.rs"));
    std::fs::write(&expanded, DECLARATIONS.concat()).unwrap();
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs")).with_src(expanded);
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);

    let header = root.join("../../include/mie_ops.h");
    if std::env::var_os("MIE_OPS_WRITE_HEADER").is_some() {
        std::fs::write(&header, &generated).unwrap();
    }
    assert!(std::fs::read(header).unwrap() == generated, "include/mie_ops.h is stale: run `make header`");
}
