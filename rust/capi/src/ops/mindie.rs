//! The operators of MindIE-LLM's server, in C.

use mie_core::ops::{mla_process, top_k_top_p};

use super::*;

operators! {
    /// From a layer's input to the queries of V3.2's attention, on int8 weights. Also stores each token's latent row and
    /// rope.
    /// Outputs: q_nope, [T, N, 512] in kv_cache's dtype; q_rope, [T, N, 64] in input's.
    fn npu_mla_process -> 2;

    struct mie_npu_mla_process_args {
        /// [T, H]
        input: Tensor,
        /// [H]
        gamma0: Tensor,
        /// [H]
        beta0: Tensor,
        /// int8 [576 + Q, H], or [1, H / 32, 576 + Q, 32] in NZ order. Its rows give the latent row, its rope and the
        /// queries' rank.
        wdqkv: Tensor => [Fractal],
        /// One for each row of wdqkv: f32, or int64 whose low 32 bits are an f32.
        descale0: Tensor,
        /// [Q]
        gamma1: Tensor,
        /// [Q]
        beta1: Tensor,
        /// int8 [N * (D + 64), Q], or that in NZ order.
        wuq: Tensor => [Fractal],
        /// Like descale0, for wuq.
        descale1: Tensor,
        /// [512]
        gamma2: Tensor,
        /// [T, 64], with any further axes of one element. Each angle comes once in each half.
        cos: Tensor,
        /// Like cos.
        sin: Tensor,
        /// [N, D, 512]
        wuk: Tensor,
        /// [blocks, block size, 1, 512] in input's dtype, unless cache_mode_opt says otherwise.
        kv_cache: Written => [Returned],
        /// Like kv_cache, with 64 channels.
        kv_cache_rope: Written => [Returned],
        /// [T] or shorter: block * block size + row. A token with -1, or without an entry, is not stored.
        slotmapping: Tensor,
        /// [1], or that repeated H times. This and the next five are for "per_tensor_quant_asymm".
        quant_scale0: Tensor | None => [Keywords],
        /// Likewise; int8.
        quant_offset0: Tensor | None,
        /// One int32 for each row of wdqkv.
        bias0: Tensor | None,
        quant_scale1: Tensor | None,
        quant_offset1: Tensor | None,
        bias1: Tensor | None,
        /// [1], for "int8_nzcache": divides the latent row.
        ctkv_scale: Tensor | None,
        /// [N], for "int8_nzcache": multiplies q_nope.
        q_nope_scale: Tensor | None,
        /// "krope_ctkv", or on Ascend "nzcache" or "int8_nzcache".
        cache_mode_opt: Text = c"krope_ctkv" => [Spelt("str? cache_mode_opt=None")],
        /// "per_token_quant_symm" or "per_tensor_quant_asymm".
        quant_mode_opt: Text = c"per_token_quant_symm" => [Spelt("str? quant_mode_opt=None")],
    }
    into Problem::MlaProcess(mla_process::Args);

    /// Copies logits to out, with -inf for what top-k and then top-p drop.
    /// Outputs: none.
    fn apply_top_k_top_p_custom -> 0;

    struct mie_apply_top_k_top_p_custom_args {
        /// [B, V]
        logits: Tensor,
        /// [B]. 1 keeps all, and 0 keeps one entry.
        p: Tensor | None => [Required],
        /// [B]. Ties with the k-th largest stay. 0 or less means no limit. At least one of p and k must be given.
        k: Tensor | None => [Required],
        /// Like logits.
        out: Written => [Returned],
    }
    into Problem::TopKTopP(top_k_top_p::Args);
}
