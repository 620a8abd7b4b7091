// Generated from rust/capi by `make header`. Do not edit.
// clang-format off
#include "call.h"

namespace mie_torch::kernels {

MIE_KERNEL(npu_lightning_indexer, R"((Tensor query, Tensor key, Tensor weights,
    *, Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None, Tensor? block_table=None,
    str layout_query='BSND', str layout_key='PA_BSND', SymInt selected_count=2048, int sparse_mode=3) -> Tensor)") {
  auto args = defaults(mie_npu_lightning_indexer_init);
  Call("npu_lightning_indexer", frame, {{kTensor, false, &args.query}, {kTensor, false, &args.key},
      {kTensor, false, &args.weights}, {kTensor, true, &args.actual_seq_lengths_query},
      {kTensor, true, &args.actual_seq_lengths_key}, {kTensor, true, &args.block_table},
      {kLayout, false, &args.layout_query, nullptr, "layout_query"},
      {kLayout, false, &args.layout_key, nullptr, "layout_key"}, {kSize, false, &args.selected_count},
      {kInt, false, &args.sparse_mode}})
      .run(args, mie_npu_lightning_indexer_outputs, mie_npu_lightning_indexer, 1);
}

MIE_KERNEL(lightning_indexer, R"((Tensor query, Tensor key, Tensor weights, Tensor? actual_seq_lengths_query=None,
    Tensor? actual_seq_lengths_key=None, Tensor? block_table=None, str layout_query='BSND', str layout_key='BSND',
    SymInt sparse_count=2048, int sparse_mode=3, int pre_tokens=9223372036854775807,
    int next_tokens=9223372036854775807, SymInt cmp_ratio=1, bool return_value=True, Tensor? cmp_residual=None,
    Tensor? query_dequant_scale=None, Tensor? key_dequant_scale=None, str key_format='') -> (Tensor, Tensor))") {
  auto args = defaults(mie_lightning_indexer_init);
  Call("lightning_indexer", frame, {{kTensor, false, &args.query}, {kTensor, false, &args.key},
      {kTensor, false, &args.weights}, {kTensor, true, &args.actual_seq_lengths_query},
      {kTensor, true, &args.actual_seq_lengths_key}, {kTensor, true, &args.block_table},
      {kLayout, false, &args.layout_query, nullptr, "layout_query"},
      {kLayout, false, &args.layout_key, nullptr, "layout_key"}, {kSize, false, &args.sparse_count},
      {kInt, false, &args.sparse_mode}, {kInt, false, &args.pre_tokens}, {kInt, false, &args.next_tokens},
      {kSize, false, &args.cmp_ratio}, {kFlag, false, &args.return_value}, {kTensor, true, &args.cmp_residual},
      {kTensor, true, &args.query_dequant_scale}, {kTensor, true, &args.key_dequant_scale},
      {kText, false, &args.key_format}})
      .run(args, mie_lightning_indexer_outputs, mie_lightning_indexer, 2);
}

MIE_KERNEL(lightning_indexer_grad, R"((Tensor query, Tensor key, Tensor dy, Tensor sparse_indices, Tensor weights,
    Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None, str layout='BSND', int sparse_mode=3,
    int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807,
    SymInt cmp_ratio=1) -> (Tensor, Tensor, Tensor))") {
  auto args = defaults(mie_lightning_indexer_grad_init);
  Call("lightning_indexer_grad", frame, {{kTensor, false, &args.query}, {kTensor, false, &args.key},
      {kTensor, false, &args.dy}, {kTensor, false, &args.sparse_indices}, {kTensor, false, &args.weights},
      {kTensor, true, &args.actual_seq_lengths_query}, {kTensor, true, &args.actual_seq_lengths_key},
      {kLayout, false, &args.layout, nullptr, "layout"}, {kInt, false, &args.sparse_mode},
      {kInt, false, &args.pre_tokens}, {kInt, false, &args.next_tokens}, {kSize, false, &args.cmp_ratio}})
      .run(args, mie_lightning_indexer_grad_outputs, mie_lightning_indexer_grad, 3);
}

MIE_KERNEL(npu_sparse_flash_attention, R"((Tensor query, Tensor key, Tensor value, Tensor sparse_indices,
    float scale_value, *, Tensor? block_table=None, Tensor? actual_seq_lengths_query=None,
    Tensor? actual_seq_lengths_kv=None, Tensor? query_rope=None, Tensor? key_rope=None, SymInt sparse_block_size=1,
    str layout_query='BSND', str layout_kv='BSND', int sparse_mode=3, int pre_tokens=9223372036854775807,
    int next_tokens=9223372036854775807, int attention_mode=0, bool return_softmax_lse=False, Tensor? sinks=None,
    bool? skip_holes=None, Tensor? key_dequant_scale=None, Tensor? value_dequant_scale=None,
    str kv_format='') -> (Tensor, Tensor, Tensor))") {
  auto args = defaults(mie_npu_sparse_flash_attention_init);
  Call("npu_sparse_flash_attention", frame, {{kTensor, false, &args.query}, {kTensor, false, &args.key},
      {kTensor, false, &args.value}, {kTensor, false, &args.sparse_indices}, {kFloat, false, &args.scale_value},
      {kTensor, true, &args.block_table}, {kTensor, true, &args.actual_seq_lengths_query},
      {kTensor, true, &args.actual_seq_lengths_kv}, {kTensor, true, &args.query_rope}, {kTensor, true, &args.key_rope},
      {kSize, false, &args.sparse_block_size}, {kLayout, false, &args.layout_query, nullptr, "layout_query"},
      {kLayout, false, &args.layout_kv, nullptr, "layout_kv"}, {kInt, false, &args.sparse_mode},
      {kInt, false, &args.pre_tokens}, {kInt, false, &args.next_tokens}, {kInt, false, &args.attention_mode},
      {kFlag, false, &args.return_softmax_lse}, {kTensor, true, &args.sinks}, {kFlag, true, &args.skip_holes},
      {kTensor, true, &args.key_dequant_scale}, {kTensor, true, &args.value_dequant_scale},
      {kText, false, &args.kv_format}})
      .run(args, mie_npu_sparse_flash_attention_outputs, mie_npu_sparse_flash_attention, 3);
}

MIE_KERNEL(sliding_window_attention, R"((Tensor q, Tensor ori_block_table, Tensor ori_kv, Tensor seqused_kv,
    Tensor sinks, SymInt win_size, Tensor? mask, Tensor cu_seqlens_q) -> Tensor)") {
  auto args = defaults(mie_sliding_window_attention_init);
  Call("sliding_window_attention", frame, {{kTensor, false, &args.q}, {kTensor, false, &args.ori_block_table},
      {kTensor, false, &args.ori_kv}, {kTensor, false, &args.seqused_kv}, {kTensor, false, &args.sinks},
      {kSize, false, &args.win_size}, {kTensor, true, &args.mask}, {kTensor, false, &args.cu_seqlens_q}})
      .run(args, mie_sliding_window_attention_outputs, mie_sliding_window_attention, 1);
}

MIE_KERNEL(sparse_window_attention, R"((Tensor q, Tensor ori_block_table, Tensor ori_kv, Tensor seqused_kv,
    Tensor sinks, SymInt win_size, Tensor cu_seqlens_q, Tensor cmp_block_table, Tensor cmp_kv, SymInt cmp_ratio,
    Tensor? cmp_sparse_indices=None, float? scale=None, bool? skip_holes=None) -> Tensor)") {
  auto args = defaults(mie_sparse_window_attention_init);
  Call("sparse_window_attention", frame, {{kTensor, false, &args.q}, {kTensor, false, &args.ori_block_table},
      {kTensor, false, &args.ori_kv}, {kTensor, false, &args.seqused_kv}, {kTensor, false, &args.sinks},
      {kSize, false, &args.win_size}, {kTensor, false, &args.cu_seqlens_q}, {kTensor, false, &args.cmp_block_table},
      {kTensor, false, &args.cmp_kv}, {kSize, false, &args.cmp_ratio}, {kTensor, true, &args.cmp_sparse_indices},
      {kFloat, true, &args.scale, &args.has_scale}, {kFlag, true, &args.skip_holes}})
      .run(args, mie_sparse_window_attention_outputs, mie_sparse_window_attention, 1);
}

MIE_KERNEL(sparse_flash_mla, R"((Tensor q, *, Tensor? ori_kv=None, Tensor? cmp_kv=None, Tensor? ori_sparse_indices=None,
    Tensor? cmp_sparse_indices=None, Tensor? ori_block_table=None, Tensor? cmp_block_table=None,
    Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_ori_kv=None, Tensor? cu_seqlens_cmp_kv=None, Tensor? seqused_q=None,
    Tensor? seqused_ori_kv=None, Tensor? seqused_cmp_kv=None, Tensor? cmp_residual_kv=None,
    Tensor? ori_topk_length=None, Tensor? cmp_topk_length=None, Tensor? sinks=None, Tensor? metadata=None,
    float softmax_scale=1.0, SymInt cmp_ratio=1, int ori_mask_mode=0, int cmp_mask_mode=0, SymInt ori_win_left=-1,
    SymInt ori_win_right=-1, str layout_q='BSND', str layout_kv='BSND', int topk_value_mode=1,
    bool return_softmax_lse=False, Tensor? ori_scale=None, Tensor? ori_rope=None, Tensor? cmp_scale=None,
    Tensor? cmp_rope=None, str kv_format='', bool? skip_holes=None) -> (Tensor, Tensor))") {
  auto args = defaults(mie_sparse_flash_mla_init);
  Call("sparse_flash_mla", frame, {{kTensor, false, &args.q}, {kTensor, true, &args.ori_kv},
      {kTensor, true, &args.cmp_kv}, {kTensor, true, &args.ori_sparse_indices},
      {kTensor, true, &args.cmp_sparse_indices}, {kTensor, true, &args.ori_block_table},
      {kTensor, true, &args.cmp_block_table}, {kTensor, true, &args.cu_seqlens_q},
      {kTensor, true, &args.cu_seqlens_ori_kv}, {kTensor, true, &args.cu_seqlens_cmp_kv},
      {kTensor, true, &args.seqused_q}, {kTensor, true, &args.seqused_ori_kv}, {kTensor, true, &args.seqused_cmp_kv},
      {kTensor, true, &args.cmp_residual_kv}, {kTensor, true, &args.ori_topk_length},
      {kTensor, true, &args.cmp_topk_length}, {kTensor, true, &args.sinks}, {kTensor, true, nullptr},
      {kFloat, false, &args.softmax_scale}, {kSize, false, &args.cmp_ratio}, {kInt, false, &args.ori_mask_mode},
      {kInt, false, &args.cmp_mask_mode}, {kSize, false, &args.ori_win_left}, {kSize, false, &args.ori_win_right},
      {kLayout, false, &args.layout_q, nullptr, "layout_q"}, {kLayout, false, &args.layout_kv, nullptr, "layout_kv"},
      {kInt, false, &args.topk_value_mode}, {kFlag, false, &args.return_softmax_lse}, {kTensor, true, &args.ori_scale},
      {kTensor, true, &args.ori_rope}, {kTensor, true, &args.cmp_scale}, {kTensor, true, &args.cmp_rope},
      {kText, false, &args.kv_format}, {kFlag, true, &args.skip_holes}})
      .run(args, mie_sparse_flash_mla_outputs, mie_sparse_flash_mla, 2);
}

MIE_KERNEL(norm_rope_cache, R"((Tensor x, Tensor(a!) cache, Tensor? slot_mapping=None, Tensor(b!)? cache_scale=None,
    Tensor(c!)? cache_rope=None, str cache_format='', Tensor? gamma=None, float epsilon=1e-6, Tensor? cos=None,
    Tensor? sin=None, str rotary_mode='interleave', bool rope_first=False, bool hadamard=False, bool round_scale=False,
    float min_amax=0.0) -> ())") {
  auto args = defaults(mie_norm_rope_cache_init);
  Call("norm_rope_cache", frame, {{kTensor, false, &args.x}, {kWritten, false, &args.cache},
      {kTensor, true, &args.slot_mapping}, {kWritten, true, &args.cache_scale}, {kWritten, true, &args.cache_rope},
      {kText, false, &args.cache_format}, {kTensor, true, &args.gamma}, {kFloat, false, &args.epsilon},
      {kTensor, true, &args.cos}, {kTensor, true, &args.sin}, {kText, false, &args.rotary_mode},
      {kFlag, false, &args.rope_first}, {kFlag, false, &args.hadamard}, {kFlag, false, &args.round_scale},
      {kFloat, false, &args.min_amax}})
      .run(args, mie_norm_rope_cache_outputs, mie_norm_rope_cache, 0);
}

MIE_KERNEL(npu_rotary_mul, R"((Tensor self, Tensor r1, Tensor r2, str rotary_mode='half',
    Tensor? rotate=None) -> Tensor)") {
  auto args = defaults(mie_npu_rotary_mul_init);
  Call("npu_rotary_mul", frame, {{kTensor, false, &args.input}, {kTensor, false, &args.r1}, {kTensor, false, &args.r2},
      {kText, false, &args.rotary_mode}, {kTensor, true, &args.rotate}})
      .run(args, mie_npu_rotary_mul_outputs, mie_npu_rotary_mul, 1);
}

MIE_KERNEL(compressor, R"((Tensor x, Tensor? wkv, Tensor? wgate, Tensor(a!) state_cache, Tensor ape, SymInt cmp_ratio,
    *, Tensor? state_block_table=None, Tensor? cu_seqlens=None, Tensor? seqused=None, Tensor? start_pos=None,
    int coff=1, int cache_mode=1) -> Tensor)") {
  auto args = defaults(mie_compressor_init);
  Call("compressor", frame, {{kTensor, false, &args.x}, {kTensor, true, &args.wkv}, {kTensor, true, &args.wgate},
      {kWritten, false, &args.state_cache}, {kTensor, false, &args.ape}, {kSize, false, &args.cmp_ratio},
      {kTensor, true, &args.state_block_table}, {kTensor, true, &args.cu_seqlens}, {kTensor, true, &args.seqused},
      {kTensor, true, &args.start_pos}, {kInt, false, &args.coff}, {kInt, false, &args.cache_mode}})
      .run(args, mie_compressor_outputs, mie_compressor, 1);
}

MIE_KERNEL(attention, R"((Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, bool is_causal=False,
    float? scale=None, bool unrounded=False) -> (Tensor, Tensor))") {
  auto args = defaults(mie_attention_init);
  Call("attention", frame, {{kTensor, false, &args.query}, {kTensor, false, &args.key}, {kTensor, false, &args.value},
      {kTensor, true, &args.attn_mask}, {kFlag, false, &args.is_causal}, {kFloat, true, &args.scale, &args.has_scale},
      {kFlag, false, &args.unrounded}})
      .run(args, mie_attention_outputs, mie_attention, 2);
}

MIE_KERNEL(la, R"((Tensor query, Tensor key, Tensor value, Tensor? atten_mask=None, Tensor? alibi_mask=None,
    Tensor? drop_mask=None, float scale_value=1.0, SymInt head_num=2, str input_layout='BNSD', float keep_prob=1.0,
    SymInt pre_tokens=2147483647, SymInt next_tokens=1, bool is_highPrecision=True) -> (Tensor, Tensor))") {
  auto args = defaults(mie_la_init);
  Call("la", frame, {{kTensor, false, &args.query}, {kTensor, false, &args.key}, {kTensor, false, &args.value},
      {kTensor, true, &args.atten_mask}, {kTensor, true, &args.alibi_mask}, {kTensor, true, &args.drop_mask},
      {kFloat, false, &args.scale_value}, {kSize, false, &args.head_num},
      {kLayout, false, &args.input_layout, nullptr, "input_layout"}, {kFloat, false, &args.keep_prob},
      {kSize, false, &args.pre_tokens}, {kSize, false, &args.next_tokens}, {kFlag, false, &args.is_high_precision}})
      .run(args, mie_la_outputs, mie_la, 2);
}

MIE_KERNEL(la_preprocess, R"((Tensor query, Tensor key, Tensor value,
    SymInt align_len=256) -> (Tensor, Tensor, Tensor))") {
  auto args = defaults(mie_la_preprocess_init);
  Call("la_preprocess", frame, {{kTensor, false, &args.query}, {kTensor, false, &args.key},
      {kTensor, false, &args.value}, {kSize, false, &args.align_len}})
      .run(args, mie_la_preprocess_outputs, mie_la_preprocess, 3);
}

MIE_KERNEL(rainfusionattention, R"((Tensor query, Tensor key, Tensor value, Tensor select_idx, Tensor select_num_idx,
    SymInt[] blockshape, Tensor? attn_mask=None, SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_kvlen=None,
    Tensor? block_table=None, str q_input_layout='TND', str kv_input_layout='TND', SymInt head_num=1, int mask_type=0,
    float scale=1.0, int inner_precise=1, SymInt block_size=0) -> (Tensor, Tensor))") {
  auto args = defaults(mie_rainfusionattention_init);
  Call("rainfusionattention", frame, {{kTensor, false, &args.query}, {kTensor, false, &args.key},
      {kTensor, false, &args.value}, {kTensor, false, &args.select_idx}, {kTensor, false, &args.select_num_idx},
      {kSizes, false, &args.blockshape}, {kTensor, true, &args.attn_mask}, {kSizes, true, &args.actual_seq_qlen},
      {kSizes, true, &args.actual_seq_kvlen}, {kTensor, true, &args.block_table},
      {kLayout, false, &args.q_input_layout, nullptr, "q_input_layout"},
      {kLayout, false, &args.kv_input_layout, nullptr, "kv_input_layout"}, {kSize, false, &args.head_num},
      {kInt, false, &args.mask_type}, {kFloat, false, &args.scale}, {kInt, false, &args.inner_precise},
      {kSize, false, &args.block_size}})
      .run(args, mie_rainfusionattention_outputs, mie_rainfusionattention, 2);
}

MIE_KERNEL(sparse_block_estimate, R"((Tensor query, Tensor key, SymInt[]? actual_seq_lengths=None,
    SymInt[]? actual_seq_lengths_kv=None, str input_layout='BNSD', SymInt stride=8, SymInt sparse_size=128,
    SymInt num_heads=1, SymInt num_key_value_heads=1, float scale_value=1.0, float threshold=1.0, bool causal=True,
    bool keep_sink=True, bool keep_recent=True, float row_sparse=1.0) -> (Tensor, Tensor))") {
  auto args = defaults(mie_sparse_block_estimate_init);
  Call("sparse_block_estimate", frame, {{kTensor, false, &args.query}, {kTensor, false, &args.key},
      {kSizes, true, &args.actual_seq_lengths}, {kSizes, true, &args.actual_seq_lengths_kv},
      {kLayout, false, &args.input_layout, nullptr, "input_layout"}, {kSize, false, &args.stride},
      {kSize, false, &args.sparse_size}, {kSize, false, &args.num_heads}, {kSize, false, &args.num_key_value_heads},
      {kFloat, false, &args.scale_value}, {kFloat, false, &args.threshold}, {kFlag, false, &args.causal},
      {kFlag, false, &args.keep_sink}, {kFlag, false, &args.keep_recent}, {kFloat, false, &args.row_sparse}})
      .run(args, mie_sparse_block_estimate_outputs, mie_sparse_block_estimate, 2);
}

MIE_KERNEL(ada_block_sparse_attention, R"((Tensor query, Tensor key, Tensor value, Tensor sparse_mask,
    Tensor sparse_count_table, str input_layout='BNSD', SymInt sparse_size=128, SymInt num_heads=1,
    SymInt num_key_value_heads=1, float scale_value=1.0, bool causal=True, int inner_precise=1,
    SymInt pre_tokens=214748647, SymInt next_tokens=0, SymInt[]? actual_seq_lengths=None,
    SymInt[]? actual_seq_lengths_kv=None) -> Tensor)") {
  auto args = defaults(mie_ada_block_sparse_attention_init);
  Call("ada_block_sparse_attention", frame, {{kTensor, false, &args.query}, {kTensor, false, &args.key},
      {kTensor, false, &args.value}, {kTensor, false, &args.sparse_mask}, {kTensor, false, &args.sparse_count_table},
      {kLayout, false, &args.input_layout, nullptr, "input_layout"}, {kSize, false, &args.sparse_size},
      {kSize, false, &args.num_heads}, {kSize, false, &args.num_key_value_heads}, {kFloat, false, &args.scale_value},
      {kFlag, false, &args.causal}, {kInt, false, &args.inner_precise}, {kSize, false, &args.pre_tokens},
      {kSize, false, &args.next_tokens}, {kSizes, true, &args.actual_seq_lengths},
      {kSizes, true, &args.actual_seq_lengths_kv}})
      .run(args, mie_ada_block_sparse_attention_outputs, mie_ada_block_sparse_attention, 1);
}

MIE_KERNEL(block_sparse_attention, R"((Tensor query, Tensor key, Tensor value, Tensor? block_sparse_mask=None,
    SymInt[] block_shape=[128,128], str q_input_layout='BNSD', str kv_input_layout='BNSD', SymInt num_key_value_heads=1,
    float scale_value=1.0, int inner_precise=0, SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None,
    int softmax_lse_flag=0, Tensor? q_dequant_scale=None, Tensor? k_dequant_scale=None, Tensor? v_dequant_scale=None,
    bool unrounded=False) -> (Tensor, Tensor))") {
  auto args = defaults(mie_block_sparse_attention_init);
  Call("block_sparse_attention", frame, {{kTensor, false, &args.query}, {kTensor, false, &args.key},
      {kTensor, false, &args.value}, {kTensor, true, &args.block_sparse_mask}, {kSizes, false, &args.block_shape},
      {kLayout, false, &args.q_input_layout, nullptr, "q_input_layout"},
      {kLayout, false, &args.kv_input_layout, nullptr, "kv_input_layout"}, {kSize, false, &args.num_key_value_heads},
      {kFloat, false, &args.scale_value}, {kInt, false, &args.inner_precise}, {kSizes, true, &args.actual_seq_lengths},
      {kSizes, true, &args.actual_seq_lengths_kv}, {kInt, false, &args.softmax_lse_flag},
      {kTensor, true, &args.q_dequant_scale}, {kTensor, true, &args.k_dequant_scale},
      {kTensor, true, &args.v_dequant_scale}, {kFlag, false, &args.unrounded}})
      .run(args, mie_block_sparse_attention_outputs, mie_block_sparse_attention, 2);
}

MIE_KERNEL(adaln, R"((Tensor x, Tensor scale, Tensor shift, Tensor? weight=None, Tensor? bias=None,
    float? epsilon=1e-5) -> Tensor)") {
  auto args = defaults(mie_adaln_init);
  Call("adaln", frame, {{kTensor, false, &args.x}, {kTensor, false, &args.scale}, {kTensor, false, &args.shift},
      {kTensor, true, &args.weight}, {kTensor, true, &args.bias}, {kFloat, true, &args.epsilon}})
      .run(args, mie_adaln_outputs, mie_adaln, 1);
}

MIE_KERNEL(adaln_v2, R"((Tensor x, Tensor scale, Tensor shift, Tensor? weight=None, Tensor? bias=None,
    float? epsilon=1e-5) -> (Tensor, Tensor, Tensor))") {
  auto args = defaults(mie_adaln_v2_init);
  Call("adaln_v2", frame, {{kTensor, false, &args.x}, {kTensor, false, &args.scale}, {kTensor, false, &args.shift},
      {kTensor, true, &args.weight}, {kTensor, true, &args.bias}, {kFloat, true, &args.epsilon}})
      .run(args, mie_adaln_v2_outputs, mie_adaln_v2, 3);
}

MIE_KERNEL(layernorm, R"((Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None,
    float eps=1e-5, int impl_mode=0) -> (Tensor, Tensor, Tensor))") {
  auto args = defaults(mie_layernorm_init);
  Call("layernorm", frame, {{kTensor, false, &args.input}, {kSizes, false, &args.normalized_shape},
      {kTensor, true, &args.weight}, {kTensor, true, &args.bias}, {kFloat, false, &args.eps},
      {kInt, false, &args.impl_mode}})
      .run(args, mie_layernorm_outputs, mie_layernorm, 3);
}

MIE_KERNEL(npu_rms_norm, R"((Tensor self, Tensor gamma, float epsilon=1e-6) -> (Tensor, Tensor))") {
  auto args = defaults(mie_npu_rms_norm_init);
  Call("npu_rms_norm", frame, {{kTensor, false, &args.input}, {kTensor, false, &args.gamma},
      {kFloat, false, &args.epsilon}})
      .run(args, mie_npu_rms_norm_outputs, mie_npu_rms_norm, 2);
}

MIE_KERNEL(hstu_attention, R"((Tensor q, Tensor k, Tensor v, Tensor seq_offset_q, Tensor seq_offset_k,
    SymInt max_seqlen_q, SymInt max_seqlen_k, Tensor? rab=None, Tensor? mask=None, float alpha=1.0, float scale=0.0,
    bool causal=False, Tensor? num_context=None, Tensor? num_target=None, SymInt target_group_size=1,
    SymInt max_attn_len=0, SymInt min_full_attn_seq_len=0, SymInt contextual_seq_len=0) -> Tensor)") {
  auto args = defaults(mie_hstu_attention_init);
  Call("hstu_attention", frame, {{kTensor, false, &args.q}, {kTensor, false, &args.k}, {kTensor, false, &args.v},
      {kTensor, false, &args.seq_offset_q}, {kTensor, false, &args.seq_offset_k}, {kSize, false, &args.max_seqlen_q},
      {kSize, false, &args.max_seqlen_k}, {kTensor, true, &args.rab}, {kTensor, true, &args.mask},
      {kFloat, false, &args.alpha}, {kFloat, false, &args.scale}, {kFlag, false, &args.causal},
      {kTensor, true, &args.num_context}, {kTensor, true, &args.num_target}, {kSize, false, &args.target_group_size},
      {kSize, false, &args.max_attn_len}, {kSize, false, &args.min_full_attn_seq_len},
      {kSize, false, &args.contextual_seq_len}})
      .run(args, mie_hstu_attention_outputs, mie_hstu_attention, 1);
}

MIE_KERNEL(hstu_attention_backward, R"((Tensor grad, Tensor q, Tensor k, Tensor v, Tensor seq_offset_q,
    Tensor seq_offset_k, SymInt max_seqlen_q, SymInt max_seqlen_k, Tensor? rab=None, Tensor? mask=None, float alpha=1.0,
    float scale=0.0, bool causal=False, Tensor? num_context=None, Tensor? num_target=None, SymInt target_group_size=1,
    SymInt max_attn_len=0, SymInt min_full_attn_seq_len=0, SymInt contextual_seq_len=0,
    bool need_drab=True) -> (Tensor, Tensor, Tensor, Tensor))") {
  auto args = defaults(mie_hstu_attention_backward_init);
  auto forward = defaults(mie_hstu_attention_init);
  args.forward = &forward;
  Call("hstu_attention_backward", frame, {{kTensor, false, &args.grad}, {kTensor, false, &forward.q},
      {kTensor, false, &forward.k}, {kTensor, false, &forward.v}, {kTensor, false, &forward.seq_offset_q},
      {kTensor, false, &forward.seq_offset_k}, {kSize, false, &forward.max_seqlen_q},
      {kSize, false, &forward.max_seqlen_k}, {kTensor, true, &forward.rab}, {kTensor, true, &forward.mask},
      {kFloat, false, &forward.alpha}, {kFloat, false, &forward.scale}, {kFlag, false, &forward.causal},
      {kTensor, true, &forward.num_context}, {kTensor, true, &forward.num_target},
      {kSize, false, &forward.target_group_size}, {kSize, false, &forward.max_attn_len},
      {kSize, false, &forward.min_full_attn_seq_len}, {kSize, false, &forward.contextual_seq_len},
      {kFlag, false, &args.need_drab}})
      .run(args, mie_hstu_attention_backward_outputs, mie_hstu_attention_backward, 4);
}

MIE_KERNEL(npu_sparse_flash_attention_grad, R"((Tensor query, Tensor key, Tensor? value, Tensor sparse_indices,
    Tensor d_out, Tensor out, Tensor softmax_max, Tensor softmax_sum, float scale_value, SymInt sparse_block_size,
    Tensor? query_rope=None, Tensor? key_rope=None, Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None,
    str? layout='BSND', int? sparse_mode=3, int? pre_tokens=9223372036854775807, int? next_tokens=9223372036854775807,
    int? attention_mode=0, bool? skip_holes=None, Tensor? d_lse=None,
    Tensor? sinks=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor))") {
  auto args = defaults(mie_npu_sparse_flash_attention_grad_init);
  Call("npu_sparse_flash_attention_grad", frame, {{kTensor, false, &args.query}, {kTensor, false, &args.key},
      {kTensor, true, &args.value}, {kTensor, false, &args.sparse_indices}, {kTensor, false, &args.d_out},
      {kTensor, false, &args.out}, {kTensor, false, &args.softmax_max}, {kTensor, false, &args.softmax_sum},
      {kFloat, false, &args.scale_value}, {kSize, false, &args.sparse_block_size}, {kTensor, true, &args.query_rope},
      {kTensor, true, &args.key_rope}, {kTensor, true, &args.actual_seq_qlen}, {kTensor, true, &args.actual_seq_kvlen},
      {kLayout, true, &args.layout, nullptr, "layout"}, {kInt, true, &args.sparse_mode}, {kInt, true, &args.pre_tokens},
      {kInt, true, &args.next_tokens}, {kInt, true, &args.attention_mode}, {kFlag, true, &args.skip_holes},
      {kTensor, true, &args.d_lse}, {kTensor, true, &args.sinks}})
      .run(args, mie_npu_sparse_flash_attention_grad_outputs, mie_npu_sparse_flash_attention_grad, 5);
}

MIE_KERNEL(sparse_flash_mla_grad, R"((Tensor q, Tensor dout, Tensor attn_out, Tensor softmax_lse, Tensor? ori_kv=None,
    Tensor? cmp_kv=None, Tensor? ori_sparse_indices=None, Tensor? cmp_sparse_indices=None, Tensor? cu_seqlens_q=None,
    Tensor? cu_seqlens_ori_kv=None, Tensor? cu_seqlens_cmp_kv=None, Tensor? seqused_q=None, Tensor? seqused_ori_kv=None,
    Tensor? seqused_cmp_kv=None, Tensor? cmp_residual_kv=None, Tensor? ori_topk_length=None,
    Tensor? cmp_topk_length=None, Tensor? sinks=None, Tensor? metadata=None, float? softmax_scale=None,
    SymInt? cmp_ratio=None, int ori_mask_mode=0, int cmp_mask_mode=0, SymInt ori_win_left=-1, SymInt ori_win_right=-1,
    str layout_q='BSND', str layout_kv='BSND', bool? skip_holes=None,
    Tensor? d_lse=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor))") {
  auto args = defaults(mie_sparse_flash_mla_grad_init);
  Call("sparse_flash_mla_grad", frame, {{kTensor, false, &args.q}, {kTensor, false, &args.dout},
      {kTensor, false, &args.attn_out}, {kTensor, false, &args.softmax_lse}, {kTensor, true, &args.ori_kv},
      {kTensor, true, &args.cmp_kv}, {kTensor, true, &args.ori_sparse_indices},
      {kTensor, true, &args.cmp_sparse_indices}, {kTensor, true, &args.cu_seqlens_q},
      {kTensor, true, &args.cu_seqlens_ori_kv}, {kTensor, true, &args.cu_seqlens_cmp_kv},
      {kTensor, true, &args.seqused_q}, {kTensor, true, &args.seqused_ori_kv}, {kTensor, true, &args.seqused_cmp_kv},
      {kTensor, true, &args.cmp_residual_kv}, {kTensor, true, &args.ori_topk_length},
      {kTensor, true, &args.cmp_topk_length}, {kTensor, true, &args.sinks}, {kTensor, true, nullptr},
      {kFloat, true, &args.softmax_scale, &args.has_softmax_scale}, {kSize, true, &args.cmp_ratio, &args.has_cmp_ratio},
      {kInt, false, &args.ori_mask_mode}, {kInt, false, &args.cmp_mask_mode}, {kSize, false, &args.ori_win_left},
      {kSize, false, &args.ori_win_right}, {kLayout, false, &args.layout_q, nullptr, "layout_q"},
      {kLayout, false, &args.layout_kv, nullptr, "layout_kv"}, {kFlag, true, &args.skip_holes},
      {kTensor, true, &args.d_lse}})
      .run(args, mie_sparse_flash_mla_grad_outputs, mie_sparse_flash_mla_grad, 6);
}

MIE_KERNEL(npu_block_sparse_attention_backward, R"((Tensor d_out, Tensor query, Tensor key, Tensor value,
    Tensor attention_out, Tensor softmax_lse, Tensor? block_sparse_mask, SymInt[]? block_shape,
    SymInt[]? actual_seq_lengths, SymInt[]? actual_seq_lengths_kv, str q_input_layout, str kv_input_layout,
    SymInt num_key_value_heads, float scale_value, Tensor? d_lse=None) -> (Tensor, Tensor, Tensor))") {
  auto args = defaults(mie_npu_block_sparse_attention_backward_init);
  Call("npu_block_sparse_attention_backward", frame, {{kTensor, false, &args.d_out}, {kTensor, false, &args.query},
      {kTensor, false, &args.key}, {kTensor, false, &args.value}, {kTensor, false, &args.attention_out},
      {kTensor, false, &args.softmax_lse}, {kTensor, true, &args.block_sparse_mask}, {kSizes, true, &args.block_shape},
      {kSizes, true, &args.actual_seq_lengths}, {kSizes, true, &args.actual_seq_lengths_kv},
      {kLayout, false, &args.q_input_layout, nullptr, "q_input_layout"},
      {kLayout, false, &args.kv_input_layout, nullptr, "kv_input_layout"}, {kSize, false, &args.num_key_value_heads},
      {kFloat, false, &args.scale_value}, {kTensor, true, &args.d_lse}})
      .run(args, mie_npu_block_sparse_attention_backward_outputs, mie_npu_block_sparse_attention_backward, 3);
}

MIE_KERNEL(npu_sparse_lightning_indexer_grad_kl_loss, R"((Tensor query, Tensor key, Tensor query_index,
    Tensor key_index, Tensor weights, Tensor sparse_indices, Tensor softmax_max, Tensor softmax_sum, float scale_value,
    *, Tensor? query_rope=None, Tensor? key_rope=None, SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_klen=None,
    str? layout='BSND', int? sparse_mode=3, int? pre_tokens=9223372036854775807, int? next_tokens=9223372036854775807,
    Tensor? sinks=None, bool? skip_holes=None, bool unrounded=False) -> (Tensor, Tensor, Tensor, Tensor))") {
  auto args = defaults(mie_npu_sparse_lightning_indexer_grad_kl_loss_init);
  Call("npu_sparse_lightning_indexer_grad_kl_loss", frame, {{kTensor, false, &args.query}, {kTensor, false, &args.key},
      {kTensor, false, &args.query_index}, {kTensor, false, &args.key_index}, {kTensor, false, &args.weights},
      {kTensor, false, &args.sparse_indices}, {kTensor, false, &args.softmax_max}, {kTensor, false, &args.softmax_sum},
      {kFloat, false, &args.scale_value}, {kTensor, true, &args.query_rope}, {kTensor, true, &args.key_rope},
      {kSizes, true, &args.actual_seq_qlen}, {kSizes, true, &args.actual_seq_klen},
      {kLayout, true, &args.layout, nullptr, "layout"}, {kInt, true, &args.sparse_mode}, {kInt, true, &args.pre_tokens},
      {kInt, true, &args.next_tokens}, {kTensor, true, &args.sinks}, {kFlag, true, &args.skip_holes},
      {kFlag, false, &args.unrounded}})
      .run(args, mie_npu_sparse_lightning_indexer_grad_kl_loss_outputs, mie_npu_sparse_lightning_indexer_grad_kl_loss, 4);
}

MIE_KERNEL(npu_dense_lightning_indexer_grad_kl_loss, R"((Tensor query, Tensor key, Tensor query_index, Tensor key_index,
    Tensor weights, Tensor? softmax_max, Tensor? softmax_sum, Tensor? softmax_max_index, Tensor? softmax_sum_index,
    float scale_value, *, Tensor? query_rope=None, Tensor? key_rope=None, SymInt[]? actual_seq_qlen=None,
    SymInt[]? actual_seq_klen=None, str? layout='BSND', int? sparse_mode=3, int? pre_tokens=9223372036854775807,
    int? next_tokens=9223372036854775807, bool unrounded=False) -> (Tensor, Tensor, Tensor, Tensor))") {
  auto args = defaults(mie_npu_dense_lightning_indexer_grad_kl_loss_init);
  Call("npu_dense_lightning_indexer_grad_kl_loss", frame, {{kTensor, false, &args.query}, {kTensor, false, &args.key},
      {kTensor, false, &args.query_index}, {kTensor, false, &args.key_index}, {kTensor, false, &args.weights},
      {kTensor, true, &args.softmax_max}, {kTensor, true, &args.softmax_sum}, {kTensor, true, &args.softmax_max_index},
      {kTensor, true, &args.softmax_sum_index}, {kFloat, false, &args.scale_value}, {kTensor, true, &args.query_rope},
      {kTensor, true, &args.key_rope}, {kSizes, true, &args.actual_seq_qlen}, {kSizes, true, &args.actual_seq_klen},
      {kLayout, true, &args.layout, nullptr, "layout"}, {kInt, true, &args.sparse_mode}, {kInt, true, &args.pre_tokens},
      {kInt, true, &args.next_tokens}, {kFlag, false, &args.unrounded}})
      .run(args, mie_npu_dense_lightning_indexer_grad_kl_loss_outputs, mie_npu_dense_lightning_indexer_grad_kl_loss, 4);
}

MIE_KERNEL(attention_backward, R"((Tensor d_out, Tensor out, Tensor statistics, Tensor query, Tensor key, Tensor value,
    Tensor? attn_mask=None, bool is_causal=False, float? scale=None,
    Tensor? d_lse=None) -> (Tensor, Tensor, Tensor))") {
  auto args = defaults(mie_attention_backward_init);
  Call("attention_backward", frame, {{kTensor, false, &args.d_out}, {kTensor, false, &args.out},
      {kTensor, false, &args.statistics}, {kTensor, false, &args.query}, {kTensor, false, &args.key},
      {kTensor, false, &args.value}, {kTensor, true, &args.attn_mask}, {kFlag, false, &args.is_causal},
      {kFloat, true, &args.scale, &args.has_scale}, {kTensor, true, &args.d_lse}})
      .run(args, mie_attention_backward_outputs, mie_attention_backward, 3);
}

MIE_KERNEL(linear, R"((Tensor x, Tensor weight, Tensor? scale=None, Tensor? bias=None,
    bool transposed=False) -> Tensor)") {
  auto args = defaults(mie_linear_init);
  Call("linear", frame, {{kTensor, false, &args.x}, {kTensor, false, &args.weight}, {kTensor, true, &args.scale},
      {kTensor, true, &args.bias}, {kFlag, false, &args.transposed}})
      .run(args, mie_linear_outputs, mie_linear, 1);
}

MIE_KERNEL(experts, R"((Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor gate_up, Tensor down,
    Tensor? gate_up_scale=None, Tensor? down_scale=None, Tensor? gate_up_bias=None, Tensor? down_bias=None,
    str activation='silu', float? limit=None) -> Tensor)") {
  auto args = defaults(mie_experts_init);
  Call("experts", frame, {{kTensor, false, &args.x}, {kTensor, false, &args.topk_ids},
      {kTensor, false, &args.topk_weights}, {kTensor, false, &args.gate_up}, {kTensor, false, &args.down},
      {kTensor, true, &args.gate_up_scale}, {kTensor, true, &args.down_scale}, {kTensor, true, &args.gate_up_bias},
      {kTensor, true, &args.down_bias}, {kText, false, &args.activation}, {kFloat, true, &args.limit, &args.has_limit}})
      .run(args, mie_experts_outputs, mie_experts, 1);
}

MIE_KERNEL(experts_backward, R"((Tensor grad, Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor gate_up,
    Tensor down, Tensor? gate_up_scale=None, Tensor? down_scale=None, Tensor? gate_up_bias=None, Tensor? down_bias=None,
    str activation='silu', float? limit=None) -> (Tensor, Tensor))") {
  auto args = defaults(mie_experts_backward_init);
  auto forward = defaults(mie_experts_init);
  args.forward = &forward;
  Call("experts_backward", frame, {{kTensor, false, &args.grad}, {kTensor, false, &forward.x},
      {kTensor, false, &forward.topk_ids}, {kTensor, false, &forward.topk_weights}, {kTensor, false, &forward.gate_up},
      {kTensor, false, &forward.down}, {kTensor, true, &forward.gate_up_scale}, {kTensor, true, &forward.down_scale},
      {kTensor, true, &forward.gate_up_bias}, {kTensor, true, &forward.down_bias}, {kText, false, &forward.activation},
      {kFloat, true, &forward.limit, &forward.has_limit}})
      .run(args, mie_experts_backward_outputs, mie_experts_backward, 2);
}

MIE_KERNEL(hyper_connection, R"((Tensor streams, Tensor weight, Tensor scale, Tensor bias, int iterations=20,
    float epsilon=1e-6, float norm_epsilon=1e-6) -> (Tensor, Tensor, Tensor))") {
  auto args = defaults(mie_hyper_connection_init);
  Call("hyper_connection", frame, {{kTensor, false, &args.streams}, {kTensor, false, &args.weight},
      {kTensor, false, &args.scale}, {kTensor, false, &args.bias}, {kInt, false, &args.iterations},
      {kFloat, false, &args.epsilon}, {kFloat, false, &args.norm_epsilon}})
      .run(args, mie_hyper_connection_outputs, mie_hyper_connection, 3);
}

MIE_PRIVATE_KERNEL(npu_mla_process, R"((Tensor input, Tensor gamma0, Tensor beta0, Tensor wdqkv, Tensor descale0,
    Tensor gamma1, Tensor beta1, Tensor wuq, Tensor descale1, Tensor gamma2, Tensor cos, Tensor sin, Tensor wuk,
    Tensor(a!) kv_cache, Tensor(b!) kv_cache_rope, Tensor slotmapping, *, Tensor? quant_scale0=None,
    Tensor? quant_offset0=None, Tensor? bias0=None, Tensor? quant_scale1=None, Tensor? quant_offset1=None,
    Tensor? bias1=None, Tensor? ctkv_scale=None, Tensor? q_nope_scale=None, str? cache_mode_opt=None,
    str? quant_mode_opt=None) -> (Tensor, Tensor))") {
  auto args = defaults(mie_npu_mla_process_init);
  Call("npu_mla_process", frame, {{kTensor, false, &args.input}, {kTensor, false, &args.gamma0},
      {kTensor, false, &args.beta0}, {kFractal, false, &args.wdqkv}, {kTensor, false, &args.descale0},
      {kTensor, false, &args.gamma1}, {kTensor, false, &args.beta1}, {kFractal, false, &args.wuq},
      {kTensor, false, &args.descale1}, {kTensor, false, &args.gamma2}, {kTensor, false, &args.cos},
      {kTensor, false, &args.sin}, {kTensor, false, &args.wuk}, {kWritten, false, &args.kv_cache},
      {kWritten, false, &args.kv_cache_rope}, {kTensor, false, &args.slotmapping}, {kTensor, true, &args.quant_scale0},
      {kTensor, true, &args.quant_offset0}, {kTensor, true, &args.bias0}, {kTensor, true, &args.quant_scale1},
      {kTensor, true, &args.quant_offset1}, {kTensor, true, &args.bias1}, {kTensor, true, &args.ctkv_scale},
      {kTensor, true, &args.q_nope_scale}, {kText, true, &args.cache_mode_opt}, {kText, true, &args.quant_mode_opt}})
      .run(args, mie_npu_mla_process_outputs, mie_npu_mla_process, 2);
}

MIE_PRIVATE_KERNEL(apply_top_k_top_p_custom, R"((Tensor logits, Tensor? p, Tensor? k, Tensor(a!) out) -> ())") {
  auto args = defaults(mie_apply_top_k_top_p_custom_init);
  Call("apply_top_k_top_p_custom", frame, {{kTensor, false, &args.logits}, {kTensor, true, &args.p},
      {kTensor, true, &args.k}, {kWritten, false, &args.out}})
      .run(args, mie_apply_top_k_top_p_custom_outputs, mie_apply_top_k_top_p_custom, 0);
}

}  // namespace mie_torch::kernels
