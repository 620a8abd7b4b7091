//! Every operator: its C functions, the fields of its struct with their documented defaults, and how it is tested.

use mie_ops::*;

use crate::draw::Draw;
use crate::expected::Answer;
use crate::{Case, generate, reference};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Int,
    Float,
    /// A pointer, and a count in the next field.
    List,
    Tensor,
    /// A tensor that the call writes.
    Written,
    Text,
    /// The arguments of `hstu_attention`.
    Forward,
}

trait FieldType {
    const KIND: Kind;
}

macro_rules! field_types {
    ($($type:ty => $kind:ident),*) => { $(impl FieldType for $type { const KIND: Kind = Kind::$kind; })* };
}

field_types!(i64 => Int, f64 => Float, *const i64 => List, *const mie_tensor => Tensor);
field_types!(*mut mie_tensor => Written, *const std::ffi::c_char => Text);
field_types!(*const mie_hstu_attention_args => Forward);

const fn kind_of<Args, F: FieldType>(_: fn(&Args) -> &F) -> Kind {
    F::KIND
}

pub struct Field {
    pub name: &'static str,
    pub offset: usize,
    pub kind: Kind,
    pub default: f64,
    pub default_text: &'static str,
}

impl Field {
    pub fn end(&self) -> usize {
        self.offset + if self.kind == Kind::List { 16 } else { 8 }
    }
}

pub struct Operator {
    pub name: &'static str,
    pub(crate) struct_size: usize,
    pub(crate) fields: &'static [Field],
    pub(crate) init: unsafe fn(*mut u8, usize) -> mie_status,
    pub(crate) describe: unsafe fn(*const u8, *mut mie_output_spec, usize) -> mie_status,
    pub(crate) run: unsafe fn(*const mie_context, *const u8, *const mie_tensor, usize) -> mie_status,
    pub(crate) outputs: usize,
    pub(crate) generate: fn(&mut Draw, &mut Case),
    pub(crate) reference: fn(&Case) -> Answer,
}

impl Operator {
    pub fn named(name: &str) -> &'static Self {
        OPERATORS.iter().find(|operator| operator.name == name).unwrap_or_else(|| panic!("there is no {name}"))
    }

    /// The operator whose arguments this one's struct points to.
    pub(crate) fn forward(&self) -> Option<&'static Self> {
        self.fields.iter().any(|field| field.kind == Kind::Forward).then(|| Self::named("hstu_attention"))
    }
}

macro_rules! operators {
    ($(
        $run:ident, $init:ident, $describe:ident: $family:ident -> $outputs:literal,
        $args:ty { $($field:ident $(= $default:expr)? $(=> $text:literal)?),* }
    )*) => {
        [$(Operator {
            name: stringify!($run).split_at("mie_".len()).1,
            struct_size: size_of::<$args>(),
            fields: &[$(Field {
                name: stringify!($field),
                offset: std::mem::offset_of!($args, $field),
                kind: kind_of(|args: &$args| &args.$field),
                default: 0.0 $(+ $default as f64)?,
                default_text: concat!($($text)?),
            }),*],
            // SAFETY: these three are called as unsafe functions, under the contract of those that they forward to.
            init: |args, size| unsafe { $init(args.cast(), size) },
            // SAFETY: as above.
            describe: |args, specs, count| unsafe { $describe(args.cast(), specs, count) },
            // SAFETY: as above.
            run: |context, args, outputs, count| unsafe { $run(context, args.cast(), outputs, count) },
            outputs: $outputs,
            generate: generate::$family,
            reference: reference::$family,
        }),*]
    };
}

pub static OPERATORS: [Operator; 29] = operators! {
    mie_npu_lightning_indexer, mie_npu_lightning_indexer_init, mie_npu_lightning_indexer_outputs: indexer -> 1,
    mie_npu_lightning_indexer_args {
        query, key, weights, actual_seq_lengths_query, actual_seq_lengths_key, block_table,
        layout_query = MIE_LAYOUT_BSND, layout_key = MIE_LAYOUT_PA_BSND, selected_count = 2048, sparse_mode = 3
    }

    mie_lightning_indexer, mie_lightning_indexer_init, mie_lightning_indexer_outputs: indexer -> 2,
    mie_lightning_indexer_args {
        query, key, weights, actual_seq_lengths_query, actual_seq_lengths_key, block_table,
        layout_query = MIE_LAYOUT_BSND, layout_key = MIE_LAYOUT_BSND, sparse_count = 2048, sparse_mode = 3,
        pre_tokens = i64::MAX, next_tokens = i64::MAX, cmp_ratio = 1, return_value = 1, cmp_residual,
        query_dequant_scale, key_dequant_scale, key_format
    }

    mie_lightning_indexer_grad, mie_lightning_indexer_grad_init, mie_lightning_indexer_grad_outputs: indexer_grad -> 3,
    mie_lightning_indexer_grad_args {
        query, key, dy, sparse_indices, weights, actual_seq_lengths_query, actual_seq_lengths_key,
        layout = MIE_LAYOUT_BSND, sparse_mode = 3, pre_tokens = i64::MAX, next_tokens = i64::MAX, cmp_ratio = 1
    }

    mie_sliding_window_attention, mie_sliding_window_attention_init, mie_sliding_window_attention_outputs: window -> 1,
    mie_sliding_window_attention_args { q, ori_block_table, ori_kv, seqused_kv, sinks, win_size = 128, cu_seqlens_q, mask }

    mie_sparse_window_attention, mie_sparse_window_attention_init, mie_sparse_window_attention_outputs: window -> 1,
    mie_sparse_window_attention_args {
        q, ori_block_table, ori_kv, seqused_kv, sinks, win_size = 128, cu_seqlens_q, cmp_block_table, cmp_kv,
        cmp_ratio = 4, cmp_sparse_indices, has_scale, scale, skip_holes = MIE_UNSET
    }

    mie_npu_sparse_flash_attention, mie_npu_sparse_flash_attention_init, mie_npu_sparse_flash_attention_outputs:
    sparse_flash -> 3,
    mie_npu_sparse_flash_attention_args {
        query, key, value, sparse_indices, scale_value = 1, block_table, actual_seq_lengths_query,
        actual_seq_lengths_kv, query_rope, key_rope, sparse_block_size = 1, layout_query = MIE_LAYOUT_BSND,
        layout_kv = MIE_LAYOUT_BSND, sparse_mode = 3, pre_tokens = i64::MAX, next_tokens = i64::MAX, attention_mode,
        return_softmax_lse, sinks, skip_holes = MIE_UNSET, key_dequant_scale, value_dequant_scale, kv_format
    }

    mie_la, mie_la_init, mie_la_outputs: laser -> 2,
    mie_la_args {
        query, key, value, atten_mask, alibi_mask, drop_mask, scale_value = 1, head_num = 2,
        input_layout = MIE_LAYOUT_BNSD, keep_prob = 1, pre_tokens = i32::MAX, next_tokens = 1, is_high_precision = 1
    }

    mie_la_preprocess, mie_la_preprocess_init, mie_la_preprocess_outputs: laser_preprocess -> 3,
    mie_la_preprocess_args { query, key, value, align_len = 256 }

    mie_rainfusionattention, mie_rainfusionattention_init, mie_rainfusionattention_outputs: rain -> 2,
    mie_rainfusionattention_args {
        query, key, value, select_idx, select_num_idx, blockshape, attn_mask, actual_seq_qlen, actual_seq_kvlen,
        block_table, q_input_layout = MIE_LAYOUT_TND, kv_input_layout = MIE_LAYOUT_TND, head_num = 1, mask_type,
        scale = 1, inner_precise = 1, block_size
    }

    mie_sparse_block_estimate, mie_sparse_block_estimate_init, mie_sparse_block_estimate_outputs: estimate -> 2,
    mie_sparse_block_estimate_args {
        query, key, actual_seq_lengths, actual_seq_lengths_kv, input_layout = MIE_LAYOUT_BNSD, stride = 8,
        sparse_size = 128, num_heads = 1, num_key_value_heads = 1, scale_value = 1, threshold = 1, causal = 1,
        keep_sink = 1, keep_recent = 1, row_sparse = 1
    }

    mie_ada_block_sparse_attention, mie_ada_block_sparse_attention_init, mie_ada_block_sparse_attention_outputs:
    ada_block_sparse -> 1,
    mie_ada_block_sparse_attention_args {
        query, key, value, sparse_mask, sparse_count_table, input_layout = MIE_LAYOUT_BNSD, sparse_size = 128,
        num_heads = 1, num_key_value_heads = 1, scale_value = 1, causal = 1, inner_precise = 1, pre_tokens = 214748647,
        next_tokens, actual_seq_lengths, actual_seq_lengths_kv
    }

    mie_block_sparse_attention, mie_block_sparse_attention_init, mie_block_sparse_attention_outputs: block_sparse -> 2,
    mie_block_sparse_attention_args {
        query, key, value, block_sparse_mask, block_shape, q_input_layout = MIE_LAYOUT_BNSD,
        kv_input_layout = MIE_LAYOUT_BNSD, num_key_value_heads = 1, scale_value = 1, inner_precise, actual_seq_lengths,
        actual_seq_lengths_kv, softmax_lse_flag, q_dequant_scale, k_dequant_scale, v_dequant_scale, unrounded
    }

    mie_adaln, mie_adaln_init, mie_adaln_outputs: adaln -> 1,
    mie_adaln_args { x, scale, shift, weight, bias, epsilon = 1e-5 }

    mie_adaln_v2, mie_adaln_v2_init, mie_adaln_v2_outputs: adaln -> 3,
    mie_adaln_v2_args { x, scale, shift, weight, bias, epsilon = 1e-5 }

    mie_layernorm, mie_layernorm_init, mie_layernorm_outputs: layernorm -> 3,
    mie_layernorm_args { input, normalized_shape, weight, bias, eps = 1e-5, impl_mode }

    mie_hstu_attention, mie_hstu_attention_init, mie_hstu_attention_outputs: hstu -> 1,
    mie_hstu_attention_args {
        q, k, v, seq_offset_q, seq_offset_k, max_seqlen_q, max_seqlen_k, rab, mask, alpha = 1, scale, causal,
        num_context, num_target, target_group_size = 1, max_attn_len, min_full_attn_seq_len, contextual_seq_len
    }

    mie_hstu_attention_backward, mie_hstu_attention_backward_init, mie_hstu_attention_backward_outputs: hstu -> 4,
    mie_hstu_attention_backward_args { grad, forward, need_drab = 1 }

    mie_sparse_flash_mla, mie_sparse_flash_mla_init, mie_sparse_flash_mla_outputs: sparse_mla -> 2,
    mie_sparse_flash_mla_args {
        q, ori_kv, cmp_kv, ori_sparse_indices, cmp_sparse_indices, ori_block_table, cmp_block_table, cu_seqlens_q,
        cu_seqlens_ori_kv, cu_seqlens_cmp_kv, seqused_q, seqused_ori_kv, seqused_cmp_kv, cmp_residual_kv,
        ori_topk_length, cmp_topk_length, sinks, softmax_scale = 1, cmp_ratio = 1, ori_mask_mode, cmp_mask_mode,
        ori_win_left = -1, ori_win_right = -1, layout_q = MIE_LAYOUT_BSND, layout_kv = MIE_LAYOUT_BSND,
        topk_value_mode = 1, return_softmax_lse, ori_scale, ori_rope, cmp_scale, cmp_rope, kv_format,
        skip_holes = MIE_UNSET
    }

    mie_norm_rope_cache, mie_norm_rope_cache_init, mie_norm_rope_cache_outputs: cache_write -> 0,
    mie_norm_rope_cache_args {
        x, cache, slot_mapping, cache_scale, cache_rope, cache_format, gamma, epsilon = 1e-6, cos, sin,
        rotary_mode => "interleave", rope_first, hadamard, round_scale, min_amax
    }

    mie_npu_rms_norm, mie_npu_rms_norm_init, mie_npu_rms_norm_outputs: rms_norm -> 2,
    mie_npu_rms_norm_args { input, gamma, epsilon = 1e-6 }

    mie_npu_rotary_mul, mie_npu_rotary_mul_init, mie_npu_rotary_mul_outputs: rotary -> 1,
    mie_npu_rotary_mul_args { input, r1, r2, rotary_mode => "half", rotate }

    mie_compressor, mie_compressor_init, mie_compressor_outputs: compressor -> 1,
    mie_compressor_args {
        x, wkv, wgate, state_cache, ape, cmp_ratio = 4, state_block_table, cu_seqlens, seqused, start_pos, coff = 1,
        cache_mode = 1
    }

    mie_attention, mie_attention_init, mie_attention_outputs: attention -> 2,
    mie_attention_args { query, key, value, attn_mask, is_causal, has_scale, scale, unrounded }

    mie_npu_sparse_flash_attention_grad, mie_npu_sparse_flash_attention_grad_init,
    mie_npu_sparse_flash_attention_grad_outputs: sparse_flash_grad -> 5,
    mie_npu_sparse_flash_attention_grad_args {
        query, key, value, sparse_indices, d_out, out, softmax_max, softmax_sum, scale_value = 1, sparse_block_size = 1,
        query_rope, key_rope, actual_seq_qlen, actual_seq_kvlen, layout = MIE_LAYOUT_BSND, sparse_mode = 3,
        pre_tokens = i64::MAX, next_tokens = i64::MAX, attention_mode, skip_holes = MIE_UNSET, d_lse, sinks
    }

    mie_sparse_flash_mla_grad, mie_sparse_flash_mla_grad_init,
    mie_sparse_flash_mla_grad_outputs: sparse_mla_grad -> 6,
    mie_sparse_flash_mla_grad_args {
        q, dout, attn_out, softmax_lse, ori_kv, cmp_kv, ori_sparse_indices, cmp_sparse_indices, cu_seqlens_q,
        cu_seqlens_ori_kv, cu_seqlens_cmp_kv, seqused_q, seqused_ori_kv, seqused_cmp_kv, cmp_residual_kv,
        ori_topk_length, cmp_topk_length, sinks, has_softmax_scale, softmax_scale, has_cmp_ratio, cmp_ratio,
        ori_mask_mode, cmp_mask_mode, ori_win_left = -1, ori_win_right = -1, layout_q = MIE_LAYOUT_BSND,
        layout_kv = MIE_LAYOUT_BSND, skip_holes = MIE_UNSET, d_lse
    }

    mie_npu_block_sparse_attention_backward, mie_npu_block_sparse_attention_backward_init,
    mie_npu_block_sparse_attention_backward_outputs: block_sparse_grad -> 3,
    mie_npu_block_sparse_attention_backward_args {
        d_out, query, key, value, attention_out, softmax_lse, block_sparse_mask, block_shape, actual_seq_lengths,
        actual_seq_lengths_kv, q_input_layout = MIE_LAYOUT_BNSD, kv_input_layout = MIE_LAYOUT_BNSD,
        num_key_value_heads = 1, scale_value = 1, d_lse
    }

    mie_npu_sparse_lightning_indexer_grad_kl_loss, mie_npu_sparse_lightning_indexer_grad_kl_loss_init,
    mie_npu_sparse_lightning_indexer_grad_kl_loss_outputs: kl_loss -> 4,
    mie_npu_sparse_lightning_indexer_grad_kl_loss_args {
        query, key, query_index, key_index, weights, sparse_indices, softmax_max, softmax_sum, scale_value = 1,
        query_rope, key_rope, actual_seq_qlen, actual_seq_klen, layout = MIE_LAYOUT_BSND, sparse_mode = 3,
        pre_tokens = i64::MAX, next_tokens = i64::MAX, sinks, skip_holes = MIE_UNSET, unrounded
    }

    mie_npu_dense_lightning_indexer_grad_kl_loss, mie_npu_dense_lightning_indexer_grad_kl_loss_init,
    mie_npu_dense_lightning_indexer_grad_kl_loss_outputs: kl_loss -> 4,
    mie_npu_dense_lightning_indexer_grad_kl_loss_args {
        query, key, query_index, key_index, weights, softmax_max, softmax_sum, softmax_max_index, softmax_sum_index,
        scale_value = 1, query_rope, key_rope, actual_seq_qlen, actual_seq_klen, layout = MIE_LAYOUT_BSND,
        sparse_mode = 3, pre_tokens = i64::MAX, next_tokens = i64::MAX, unrounded
    }

    mie_attention_backward, mie_attention_backward_init, mie_attention_backward_outputs: attention_grad -> 3,
    mie_attention_backward_args {
        d_out, out, statistics, query, key, value, attn_mask, is_causal, has_scale, scale, d_lse
    }
};
