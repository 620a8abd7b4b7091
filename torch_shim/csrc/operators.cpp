// Every operator's schema. Its arguments fill its C struct by position; tests/python/test_schema_fields.py pins that.
#include "call.h"

// clang-format off
MIE_OPERATOR(npu_lightning_indexer, R"((Tensor query, Tensor key, Tensor weights, *,
    Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None, Tensor? block_table=None,
    str layout_query='BSND', str layout_key='PA_BSND', SymInt selected_count=2048, int sparse_mode=3) -> Tensor)")

MIE_OPERATOR(lightning_indexer, R"((Tensor query, Tensor key, Tensor weights, Tensor? actual_seq_lengths_query=None,
    Tensor? actual_seq_lengths_key=None, Tensor? block_table=None, str layout_query='BSND', str layout_key='BSND',
    SymInt sparse_count=2048, int sparse_mode=3, int pre_tokens=9223372036854775807,
    int next_tokens=9223372036854775807, SymInt cmp_ratio=1, bool return_value=True,
    Tensor? cmp_residual=None, Tensor? query_dequant_scale=None, Tensor? key_dequant_scale=None,
    str key_format='') -> (Tensor, Tensor))")

MIE_OPERATOR(lightning_indexer_grad, R"((Tensor query, Tensor key, Tensor dy, Tensor sparse_indices, Tensor weights,
    Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None, str layout='BSND', int sparse_mode=3,
    int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807,
    SymInt cmp_ratio=1) -> (Tensor, Tensor, Tensor))")

MIE_OPERATOR(sliding_window_attention, R"((Tensor q, Tensor ori_block_table, Tensor ori_kv, Tensor seqused_kv,
    Tensor sinks, SymInt win_size, Tensor? mask, Tensor cu_seqlens_q) -> Tensor)", /*last=*/"mask")

MIE_OPERATOR(sparse_window_attention, R"((Tensor q, Tensor ori_block_table, Tensor ori_kv, Tensor seqused_kv,
    Tensor sinks, SymInt win_size, Tensor cu_seqlens_q, Tensor cmp_block_table, Tensor cmp_kv, SymInt cmp_ratio,
    Tensor? cmp_sparse_indices=None, float? scale=None, bool? skip_holes=None) -> Tensor)")

MIE_OPERATOR(npu_sparse_flash_attention, R"((Tensor query, Tensor key, Tensor value, Tensor sparse_indices,
    float scale_value, *, Tensor? block_table=None, Tensor? actual_seq_lengths_query=None,
    Tensor? actual_seq_lengths_kv=None, Tensor? query_rope=None, Tensor? key_rope=None, SymInt sparse_block_size=1,
    str layout_query='BSND', str layout_kv='BSND', int sparse_mode=3, int pre_tokens=9223372036854775807,
    int next_tokens=9223372036854775807, int attention_mode=0, bool return_softmax_lse=False, Tensor? sinks=None,
    bool? skip_holes=None, Tensor? key_dequant_scale=None, Tensor? value_dequant_scale=None,
    str kv_format='') -> (Tensor, Tensor, Tensor))")

// `metadata` is the vendor's schedule.
MIE_OPERATOR(sparse_flash_mla, R"((Tensor q, *, Tensor? ori_kv=None, Tensor? cmp_kv=None,
    Tensor? ori_sparse_indices=None, Tensor? cmp_sparse_indices=None, Tensor? ori_block_table=None,
    Tensor? cmp_block_table=None, Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_ori_kv=None,
    Tensor? cu_seqlens_cmp_kv=None, Tensor? seqused_q=None, Tensor? seqused_ori_kv=None, Tensor? seqused_cmp_kv=None,
    Tensor? cmp_residual_kv=None, Tensor? ori_topk_length=None, Tensor? cmp_topk_length=None, Tensor? sinks=None,
    Tensor? metadata=None, float softmax_scale=1.0, SymInt cmp_ratio=1, int ori_mask_mode=0, int cmp_mask_mode=0,
    SymInt ori_win_left=-1, SymInt ori_win_right=-1, str layout_q='BSND', str layout_kv='BSND', int topk_value_mode=1,
    bool return_softmax_lse=False, Tensor? ori_scale=None, Tensor? ori_rope=None, Tensor? cmp_scale=None,
    Tensor? cmp_rope=None, str kv_format='', bool? skip_holes=None) -> (Tensor, Tensor))", /*last=*/"metadata")

MIE_OPERATOR(norm_rope_cache, R"((Tensor x, Tensor(a!) cache, Tensor? slot_mapping=None, Tensor(b!)? cache_scale=None,
    Tensor(c!)? cache_rope=None, str cache_format='', Tensor? gamma=None, float epsilon=1e-6, Tensor? cos=None,
    Tensor? sin=None, str rotary_mode='interleave', bool rope_first=False, bool hadamard=False, bool round_scale=False,
    float min_amax=0.0) -> ())")

MIE_OPERATOR(npu_rms_norm, R"((Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor))")

MIE_OPERATOR(npu_rotary_mul, R"((Tensor self, Tensor r1, Tensor r2, str rotary_mode='half',
    Tensor? rotate=None) -> Tensor)")

MIE_OPERATOR(compressor, R"((Tensor x, Tensor? wkv, Tensor? wgate, Tensor(a!) state_cache, Tensor ape,
    SymInt cmp_ratio, *, Tensor? state_block_table=None, Tensor? cu_seqlens=None, Tensor? seqused=None,
    Tensor? start_pos=None, int coff=1, int cache_mode=1) -> Tensor)")

MIE_OPERATOR(attention, R"((Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, bool is_causal=False,
    float? scale=None, bool unrounded=False) -> (Tensor, Tensor))")
void mie_torch::run_attention(StableIValue* stack) { attention(stack, 7, 2); }

MIE_OPERATOR(la, R"((Tensor query, Tensor key, Tensor value, Tensor? atten_mask=None, Tensor? alibi_mask=None,
    Tensor? drop_mask=None, float scale_value=1.0, SymInt head_num=2, str input_layout='BNSD', float keep_prob=1.0,
    SymInt pre_tokens=2147483647, SymInt next_tokens=1, bool is_highPrecision=True) -> (Tensor, Tensor))")

MIE_OPERATOR(la_preprocess, R"((Tensor query, Tensor key, Tensor value,
    SymInt align_len=256) -> (Tensor, Tensor, Tensor))")

MIE_OPERATOR(rainfusionattention, R"((Tensor query, Tensor key, Tensor value, Tensor select_idx, Tensor select_num_idx,
    SymInt[] blockshape, Tensor? attn_mask=None, SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_kvlen=None,
    Tensor? block_table=None, str q_input_layout='TND', str kv_input_layout='TND', SymInt head_num=1, int mask_type=0,
    float scale=1.0, int inner_precise=1, SymInt block_size=0) -> (Tensor, Tensor))")

MIE_OPERATOR(sparse_block_estimate, R"((Tensor query, Tensor key, SymInt[]? actual_seq_lengths=None,
    SymInt[]? actual_seq_lengths_kv=None, str input_layout='BNSD', SymInt stride=8, SymInt sparse_size=128,
    SymInt num_heads=1, SymInt num_key_value_heads=1, float scale_value=1, float threshold=1, bool causal=True,
    bool keep_sink=True, bool keep_recent=True, float row_sparse=1) -> (Tensor, Tensor))")

MIE_OPERATOR(ada_block_sparse_attention, R"((Tensor query, Tensor key, Tensor value, Tensor sparse_mask,
    Tensor sparse_count_table, str input_layout='BNSD', SymInt sparse_size=128, SymInt num_heads=1,
    SymInt num_key_value_heads=1, float scale_value=1, bool causal=True, int inner_precise=1,
    SymInt pre_tokens=214748647, SymInt next_tokens=0, SymInt[]? actual_seq_lengths=None,
    SymInt[]? actual_seq_lengths_kv=None) -> Tensor)")

MIE_OPERATOR(block_sparse_attention, R"((Tensor query, Tensor key, Tensor value, Tensor? block_sparse_mask=None,
    SymInt[] block_shape=[128,128], str q_input_layout='BNSD', str kv_input_layout='BNSD', SymInt num_key_value_heads=1,
    float scale_value=1.0, int inner_precise=0, SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None,
    int softmax_lse_flag=0, Tensor? q_dequant_scale=None, Tensor? k_dequant_scale=None,
    Tensor? v_dequant_scale=None, bool unrounded=False) -> (Tensor, Tensor))")

MIE_OPERATOR(adaln, R"((Tensor x, Tensor scale, Tensor shift, Tensor? weight=None, Tensor? bias=None,
    float? epsilon=1e-5) -> Tensor)")

MIE_OPERATOR(adaln_v2, R"((Tensor x, Tensor scale, Tensor shift, Tensor? weight=None, Tensor? bias=None,
    float? epsilon=1e-5) -> (Tensor, Tensor, Tensor))")

MIE_OPERATOR(layernorm, R"((Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None,
    float eps=1e-05, int impl_mode=0) -> (Tensor, Tensor, Tensor))")

MIE_OPERATOR(hstu_attention, R"((Tensor q, Tensor k, Tensor v, Tensor seq_offset_q, Tensor seq_offset_k,
    SymInt max_seqlen_q, SymInt max_seqlen_k, Tensor? rab=None, Tensor? mask=None, float alpha=1.0, float scale=0.0,
    bool causal=False, Tensor? num_context=None, Tensor? num_target=None, SymInt target_group_size=1,
    SymInt max_attn_len=0, SymInt min_full_attn_seq_len=0, SymInt contextual_seq_len=0) -> Tensor)")

MIE_OPERATOR(hstu_attention_backward, R"((Tensor grad, Tensor q, Tensor k, Tensor v, Tensor seq_offset_q,
    Tensor seq_offset_k, SymInt max_seqlen_q, SymInt max_seqlen_k, Tensor? rab=None, Tensor? mask=None, float alpha=1.0,
    float scale=0.0, bool causal=False, Tensor? num_context=None, Tensor? num_target=None, SymInt target_group_size=1,
    SymInt max_attn_len=0, SymInt min_full_attn_seq_len=0, SymInt contextual_seq_len=0,
    bool need_drab=True) -> (Tensor, Tensor, Tensor, Tensor))", mie_hstu_attention_init)

MIE_OPERATOR(npu_sparse_flash_attention_grad, R"((Tensor query, Tensor key, Tensor? value, Tensor sparse_indices,
    Tensor d_out, Tensor out, Tensor softmax_max, Tensor softmax_sum, float scale_value, SymInt sparse_block_size,
    Tensor? query_rope=None, Tensor? key_rope=None, Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None,
    str? layout='BSND', int? sparse_mode=3, int? pre_tokens=9223372036854775807, int? next_tokens=9223372036854775807,
    int? attention_mode=0, bool? skip_holes=None, Tensor? d_lse=None,
    Tensor? sinks=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor))")

MIE_OPERATOR(sparse_flash_mla_grad, R"((Tensor q, Tensor dout, Tensor attn_out, Tensor softmax_lse, Tensor? ori_kv=None,
    Tensor? cmp_kv=None, Tensor? ori_sparse_indices=None, Tensor? cmp_sparse_indices=None, Tensor? cu_seqlens_q=None,
    Tensor? cu_seqlens_ori_kv=None, Tensor? cu_seqlens_cmp_kv=None, Tensor? seqused_q=None, Tensor? seqused_ori_kv=None,
    Tensor? seqused_cmp_kv=None, Tensor? cmp_residual_kv=None, Tensor? ori_topk_length=None,
    Tensor? cmp_topk_length=None, Tensor? sinks=None, Tensor? metadata=None, float? softmax_scale=None,
    SymInt? cmp_ratio=None, int ori_mask_mode=0, int cmp_mask_mode=0, SymInt ori_win_left=-1, SymInt ori_win_right=-1,
    str layout_q='BSND', str layout_kv='BSND',
    bool? skip_holes=None, Tensor? d_lse=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor))", /*last=*/"metadata")

MIE_OPERATOR(npu_block_sparse_attention_backward, R"((Tensor d_out, Tensor query, Tensor key, Tensor value,
    Tensor attention_out, Tensor softmax_lse, Tensor? block_sparse_mask, SymInt[]? block_shape,
    SymInt[]? actual_seq_lengths, SymInt[]? actual_seq_lengths_kv, str q_input_layout, str kv_input_layout,
    SymInt num_key_value_heads, float scale_value, Tensor? d_lse=None) -> (Tensor, Tensor, Tensor))")

MIE_OPERATOR(npu_sparse_lightning_indexer_grad_kl_loss, R"((Tensor query, Tensor key, Tensor query_index,
    Tensor key_index, Tensor weights, Tensor sparse_indices, Tensor softmax_max, Tensor softmax_sum, float scale_value,
    *, Tensor? query_rope=None, Tensor? key_rope=None, SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_klen=None,
    str? layout='BSND', int? sparse_mode=3, int? pre_tokens=9223372036854775807, int? next_tokens=9223372036854775807,
    Tensor? sinks=None, bool? skip_holes=None, bool unrounded=False) -> (Tensor, Tensor, Tensor, Tensor))")

MIE_OPERATOR(npu_dense_lightning_indexer_grad_kl_loss, R"((Tensor query, Tensor key, Tensor query_index,
    Tensor key_index, Tensor weights, Tensor? softmax_max, Tensor? softmax_sum, Tensor? softmax_max_index,
    Tensor? softmax_sum_index, float scale_value, *, Tensor? query_rope=None, Tensor? key_rope=None,
    SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_klen=None, str? layout='BSND', int? sparse_mode=3,
    int? pre_tokens=9223372036854775807, int? next_tokens=9223372036854775807,
    bool unrounded=False) -> (Tensor, Tensor, Tensor, Tensor))")

MIE_OPERATOR(attention_backward, R"((Tensor d_out, Tensor out, Tensor statistics, Tensor query, Tensor key,
    Tensor value, Tensor? attn_mask=None, bool is_causal=False, float? scale=None,
    Tensor? d_lse=None) -> (Tensor, Tensor, Tensor))")
