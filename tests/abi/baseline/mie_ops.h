#ifndef MIE_OPS_H
#define MIE_OPS_H
#include <stddef.h>
#include <stdint.h>
#define MIE_PRECISION_EXACT 0
#define MIE_PRECISION_FAST 1
#define MIE_ABI_VERSION 1
#define MIE_MAX_RANK 8
#define MIE_DEVICE_META 0
#define MIE_DEVICE_CPU 1
#define MIE_DEVICE_ASCEND 12
#define MIE_INT 0
#define MIE_UINT 1
#define MIE_FLOAT 2
#define MIE_BFLOAT 4
#define MIE_BOOL 6
#define MIE_FLOAT8_E4M3FN 10
#define MIE_FLOAT8_E8M0FNU 14
#define MIE_LAYOUT_BSND 0
#define MIE_LAYOUT_TND 1
#define MIE_LAYOUT_PA_BSND 2
#define MIE_LAYOUT_BNSD 3
#define MIE_LAYOUT_BSH 4
#define MIE_UNSET -1
typedef struct mie_launch mie_launch;
typedef int32_t mie_status;
typedef void (*mie_task)(void *state, size_t index);
typedef void (*mie_parallel_for)(void *user_data, size_t count, mie_task task, void *state);
typedef void *(*mie_allocate)(void *user_data, size_t bytes);
typedef struct mie_context {
  size_t struct_size;
  int64_t threads;
  mie_parallel_for parallel_for;
  void *parallel_for_data;
  void *stream;
  mie_allocate allocate;
  void *allocate_data;
  int64_t deterministic;
  struct mie_launch **deferred;
  int64_t precision;
} mie_context;
typedef struct mie_device {
  int32_t device_type;
  int32_t device_id;
} mie_device;
typedef struct mie_dtype {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
} mie_dtype;
typedef struct mie_tensor {
  void *data;
  struct mie_device device;
  int32_t ndim;
  struct mie_dtype dtype;
  const int64_t *shape;
  const int64_t *strides;
  uint64_t byte_offset;
} mie_tensor;
typedef struct mie_output_spec {
  struct mie_dtype dtype;
  int32_t ndim;
  int64_t shape[MIE_MAX_RANK];
} mie_output_spec;
#define MIE_OK 0
#define MIE_INVALID_ARGUMENT 1
#define MIE_UNSUPPORTED 2
#define MIE_BACKEND_UNAVAILABLE 3
#define MIE_OUT_OF_MEMORY 4
#define MIE_DEVICE_ERROR 5
#define MIE_INTERNAL_ERROR 6
#ifdef __cplusplus
extern "C" {
#endif // __cplusplus
mie_status mie_context_init(struct mie_context *context, size_t size);
const char *mie_version(void);
uint32_t mie_abi_version(void);
const char *mie_cpu_isa(void);
const char *mie_operator_name(size_t index);
mie_status mie_operator_support(const char *name, int32_t device_type, const char **detail);
mie_status mie_backend_support(int32_t device_type, const char **detail);
mie_status mie_launch_run(struct mie_launch *launch);
void mie_launch_discard(struct mie_launch *launch);
const char *mie_last_warning(void);
const char *mie_last_error(void);
mie_status mie_layout_from_name(const char *operator_name,
                                const char *argument_name,
                                const char *name,
                                int64_t *layout);
typedef struct mie_npu_lightning_indexer_args {
  size_t struct_size;
  const struct mie_tensor *query;
  const struct mie_tensor *key;
  const struct mie_tensor *weights;
  const struct mie_tensor *actual_seq_lengths_query;
  const struct mie_tensor *actual_seq_lengths_key;
  const struct mie_tensor *block_table;
  int64_t layout_query;
  int64_t layout_key;
  int64_t selected_count;
  int64_t sparse_mode;
} mie_npu_lightning_indexer_args;
mie_status mie_npu_lightning_indexer_init(mie_npu_lightning_indexer_args *args, size_t size);
mie_status mie_npu_lightning_indexer_outputs(const mie_npu_lightning_indexer_args *args, mie_output_spec *specs,
    size_t count);
mie_status mie_npu_lightning_indexer(const mie_context *context, const mie_npu_lightning_indexer_args *args,
    const mie_tensor *outputs, size_t count);
typedef struct mie_lightning_indexer_args {
  size_t struct_size;
  const struct mie_tensor *query;
  const struct mie_tensor *key;
  const struct mie_tensor *weights;
  const struct mie_tensor *actual_seq_lengths_query;
  const struct mie_tensor *actual_seq_lengths_key;
  const struct mie_tensor *block_table;
  int64_t layout_query;
  int64_t layout_key;
  int64_t sparse_count;
  int64_t sparse_mode;
  int64_t pre_tokens;
  int64_t next_tokens;
  int64_t cmp_ratio;
  int64_t return_value;
  const struct mie_tensor *cmp_residual;
  const struct mie_tensor *query_dequant_scale;
  const struct mie_tensor *key_dequant_scale;
  const char *key_format;
} mie_lightning_indexer_args;
mie_status mie_lightning_indexer_init(mie_lightning_indexer_args *args, size_t size);
mie_status mie_lightning_indexer_outputs(const mie_lightning_indexer_args *args, mie_output_spec *specs, size_t count);
mie_status mie_lightning_indexer(const mie_context *context, const mie_lightning_indexer_args *args,
    const mie_tensor *outputs, size_t count);
typedef struct mie_lightning_indexer_grad_args {
  size_t struct_size;
  const struct mie_tensor *query;
  const struct mie_tensor *key;
  const struct mie_tensor *dy;
  const struct mie_tensor *sparse_indices;
  const struct mie_tensor *weights;
  const struct mie_tensor *actual_seq_lengths_query;
  const struct mie_tensor *actual_seq_lengths_key;
  int64_t layout;
  int64_t sparse_mode;
  int64_t pre_tokens;
  int64_t next_tokens;
  int64_t cmp_ratio;
} mie_lightning_indexer_grad_args;
mie_status mie_lightning_indexer_grad_init(mie_lightning_indexer_grad_args *args, size_t size);
mie_status mie_lightning_indexer_grad_outputs(const mie_lightning_indexer_grad_args *args, mie_output_spec *specs,
    size_t count);
mie_status mie_lightning_indexer_grad(const mie_context *context, const mie_lightning_indexer_grad_args *args,
    const mie_tensor *outputs, size_t count);
typedef struct mie_npu_sparse_flash_attention_args {
  size_t struct_size;
  const struct mie_tensor *query;
  const struct mie_tensor *key;
  const struct mie_tensor *value;
  const struct mie_tensor *sparse_indices;
  double scale_value;
  const struct mie_tensor *block_table;
  const struct mie_tensor *actual_seq_lengths_query;
  const struct mie_tensor *actual_seq_lengths_kv;
  const struct mie_tensor *query_rope;
  const struct mie_tensor *key_rope;
  int64_t sparse_block_size;
  int64_t layout_query;
  int64_t layout_kv;
  int64_t sparse_mode;
  int64_t pre_tokens;
  int64_t next_tokens;
  int64_t attention_mode;
  int64_t return_softmax_lse;
  const struct mie_tensor *sinks;
  int64_t skip_holes;
  const struct mie_tensor *key_dequant_scale;
  const struct mie_tensor *value_dequant_scale;
  const char *kv_format;
} mie_npu_sparse_flash_attention_args;
mie_status mie_npu_sparse_flash_attention_init(mie_npu_sparse_flash_attention_args *args, size_t size);
mie_status mie_npu_sparse_flash_attention_outputs(const mie_npu_sparse_flash_attention_args *args,
    mie_output_spec *specs, size_t count);
mie_status mie_npu_sparse_flash_attention(const mie_context *context, const mie_npu_sparse_flash_attention_args *args,
    const mie_tensor *outputs, size_t count);
typedef struct mie_sliding_window_attention_args {
  size_t struct_size;
  const struct mie_tensor *q;
  const struct mie_tensor *ori_block_table;
  const struct mie_tensor *ori_kv;
  const struct mie_tensor *seqused_kv;
  const struct mie_tensor *sinks;
  int64_t win_size;
  const struct mie_tensor *cu_seqlens_q;
  const struct mie_tensor *mask;
} mie_sliding_window_attention_args;
mie_status mie_sliding_window_attention_init(mie_sliding_window_attention_args *args, size_t size);
mie_status mie_sliding_window_attention_outputs(const mie_sliding_window_attention_args *args, mie_output_spec *specs,
    size_t count);
mie_status mie_sliding_window_attention(const mie_context *context, const mie_sliding_window_attention_args *args,
    const mie_tensor *outputs, size_t count);
typedef struct mie_sparse_window_attention_args {
  size_t struct_size;
  const struct mie_tensor *q;
  const struct mie_tensor *ori_block_table;
  const struct mie_tensor *ori_kv;
  const struct mie_tensor *seqused_kv;
  const struct mie_tensor *sinks;
  int64_t win_size;
  const struct mie_tensor *cu_seqlens_q;
  const struct mie_tensor *cmp_block_table;
  const struct mie_tensor *cmp_kv;
  int64_t cmp_ratio;
  const struct mie_tensor *cmp_sparse_indices;
  int64_t has_scale;
  double scale;
  int64_t skip_holes;
} mie_sparse_window_attention_args;
mie_status mie_sparse_window_attention_init(mie_sparse_window_attention_args *args, size_t size);
mie_status mie_sparse_window_attention_outputs(const mie_sparse_window_attention_args *args, mie_output_spec *specs,
    size_t count);
mie_status mie_sparse_window_attention(const mie_context *context, const mie_sparse_window_attention_args *args,
    const mie_tensor *outputs, size_t count);
typedef struct mie_sparse_flash_mla_args {
  size_t struct_size;
  const struct mie_tensor *q;
  const struct mie_tensor *ori_kv;
  const struct mie_tensor *cmp_kv;
  const struct mie_tensor *ori_sparse_indices;
  const struct mie_tensor *cmp_sparse_indices;
  const struct mie_tensor *ori_block_table;
  const struct mie_tensor *cmp_block_table;
  const struct mie_tensor *cu_seqlens_q;
  const struct mie_tensor *cu_seqlens_ori_kv;
  const struct mie_tensor *cu_seqlens_cmp_kv;
  const struct mie_tensor *seqused_q;
  const struct mie_tensor *seqused_ori_kv;
  const struct mie_tensor *seqused_cmp_kv;
  const struct mie_tensor *cmp_residual_kv;
  const struct mie_tensor *ori_topk_length;
  const struct mie_tensor *cmp_topk_length;
  const struct mie_tensor *sinks;
  double softmax_scale;
  int64_t cmp_ratio;
  int64_t ori_mask_mode;
  int64_t cmp_mask_mode;
  int64_t ori_win_left;
  int64_t ori_win_right;
  int64_t layout_q;
  int64_t layout_kv;
  int64_t topk_value_mode;
  int64_t return_softmax_lse;
  const struct mie_tensor *ori_scale;
  const struct mie_tensor *ori_rope;
  const struct mie_tensor *cmp_scale;
  const struct mie_tensor *cmp_rope;
  const char *kv_format;
  int64_t skip_holes;
} mie_sparse_flash_mla_args;
mie_status mie_sparse_flash_mla_init(mie_sparse_flash_mla_args *args, size_t size);
mie_status mie_sparse_flash_mla_outputs(const mie_sparse_flash_mla_args *args, mie_output_spec *specs, size_t count);
mie_status mie_sparse_flash_mla(const mie_context *context, const mie_sparse_flash_mla_args *args,
    const mie_tensor *outputs, size_t count);
typedef struct mie_norm_rope_cache_args {
  size_t struct_size;
  const struct mie_tensor *x;
  struct mie_tensor *cache;
  const struct mie_tensor *slot_mapping;
  struct mie_tensor *cache_scale;
  struct mie_tensor *cache_rope;
  const char *cache_format;
  const struct mie_tensor *gamma;
  double epsilon;
  const struct mie_tensor *cos;
  const struct mie_tensor *sin;
  const char *rotary_mode;
  int64_t rope_first;
  int64_t hadamard;
  int64_t round_scale;
  double min_amax;
} mie_norm_rope_cache_args;
mie_status mie_norm_rope_cache_init(mie_norm_rope_cache_args *args, size_t size);
mie_status mie_norm_rope_cache_outputs(const mie_norm_rope_cache_args *args, mie_output_spec *specs, size_t count);
mie_status mie_norm_rope_cache(const mie_context *context, const mie_norm_rope_cache_args *args,
    const mie_tensor *outputs, size_t count);
typedef struct mie_npu_rotary_mul_args {
  size_t struct_size;
  const struct mie_tensor *input;
  const struct mie_tensor *r1;
  const struct mie_tensor *r2;
  const char *rotary_mode;
  const struct mie_tensor *rotate;
} mie_npu_rotary_mul_args;
mie_status mie_npu_rotary_mul_init(mie_npu_rotary_mul_args *args, size_t size);
mie_status mie_npu_rotary_mul_outputs(const mie_npu_rotary_mul_args *args, mie_output_spec *specs, size_t count);
mie_status mie_npu_rotary_mul(const mie_context *context, const mie_npu_rotary_mul_args *args,
    const mie_tensor *outputs, size_t count);
typedef struct mie_compressor_args {
  size_t struct_size;
  const struct mie_tensor *x;
  const struct mie_tensor *wkv;
  const struct mie_tensor *wgate;
  struct mie_tensor *state_cache;
  const struct mie_tensor *ape;
  int64_t cmp_ratio;
  const struct mie_tensor *state_block_table;
  const struct mie_tensor *cu_seqlens;
  const struct mie_tensor *seqused;
  const struct mie_tensor *start_pos;
  int64_t coff;
  int64_t cache_mode;
} mie_compressor_args;
mie_status mie_compressor_init(mie_compressor_args *args, size_t size);
mie_status mie_compressor_outputs(const mie_compressor_args *args, mie_output_spec *specs, size_t count);
mie_status mie_compressor(const mie_context *context, const mie_compressor_args *args, const mie_tensor *outputs,
    size_t count);
typedef struct mie_attention_args {
  size_t struct_size;
  const struct mie_tensor *query;
  const struct mie_tensor *key;
  const struct mie_tensor *value;
  const struct mie_tensor *attn_mask;
  int64_t is_causal;
  int64_t has_scale;
  double scale;
  int64_t unrounded;
} mie_attention_args;
mie_status mie_attention_init(mie_attention_args *args, size_t size);
mie_status mie_attention_outputs(const mie_attention_args *args, mie_output_spec *specs, size_t count);
mie_status mie_attention(const mie_context *context, const mie_attention_args *args, const mie_tensor *outputs,
    size_t count);
typedef struct mie_la_args {
  size_t struct_size;
  const struct mie_tensor *query;
  const struct mie_tensor *key;
  const struct mie_tensor *value;
  const struct mie_tensor *atten_mask;
  const struct mie_tensor *alibi_mask;
  const struct mie_tensor *drop_mask;
  double scale_value;
  int64_t head_num;
  int64_t input_layout;
  double keep_prob;
  int64_t pre_tokens;
  int64_t next_tokens;
  int64_t is_high_precision;
} mie_la_args;
mie_status mie_la_init(mie_la_args *args, size_t size);
mie_status mie_la_outputs(const mie_la_args *args, mie_output_spec *specs, size_t count);
mie_status mie_la(const mie_context *context, const mie_la_args *args, const mie_tensor *outputs, size_t count);
typedef struct mie_la_preprocess_args {
  size_t struct_size;
  const struct mie_tensor *query;
  const struct mie_tensor *key;
  const struct mie_tensor *value;
  int64_t align_len;
} mie_la_preprocess_args;
mie_status mie_la_preprocess_init(mie_la_preprocess_args *args, size_t size);
mie_status mie_la_preprocess_outputs(const mie_la_preprocess_args *args, mie_output_spec *specs, size_t count);
mie_status mie_la_preprocess(const mie_context *context, const mie_la_preprocess_args *args, const mie_tensor *outputs,
    size_t count);
typedef struct mie_rainfusionattention_args {
  size_t struct_size;
  const struct mie_tensor *query;
  const struct mie_tensor *key;
  const struct mie_tensor *value;
  const struct mie_tensor *select_idx;
  const struct mie_tensor *select_num_idx;
  const int64_t *blockshape;
  size_t blockshape_count;
  const struct mie_tensor *attn_mask;
  const int64_t *actual_seq_qlen;
  size_t actual_seq_qlen_count;
  const int64_t *actual_seq_kvlen;
  size_t actual_seq_kvlen_count;
  const struct mie_tensor *block_table;
  int64_t q_input_layout;
  int64_t kv_input_layout;
  int64_t head_num;
  int64_t mask_type;
  double scale;
  int64_t inner_precise;
  int64_t block_size;
} mie_rainfusionattention_args;
mie_status mie_rainfusionattention_init(mie_rainfusionattention_args *args, size_t size);
mie_status mie_rainfusionattention_outputs(const mie_rainfusionattention_args *args, mie_output_spec *specs,
    size_t count);
mie_status mie_rainfusionattention(const mie_context *context, const mie_rainfusionattention_args *args,
    const mie_tensor *outputs, size_t count);
typedef struct mie_sparse_block_estimate_args {
  size_t struct_size;
  const struct mie_tensor *query;
  const struct mie_tensor *key;
  const int64_t *actual_seq_lengths;
  size_t actual_seq_lengths_count;
  const int64_t *actual_seq_lengths_kv;
  size_t actual_seq_lengths_kv_count;
  int64_t input_layout;
  int64_t stride;
  int64_t sparse_size;
  int64_t num_heads;
  int64_t num_key_value_heads;
  double scale_value;
  double threshold;
  int64_t causal;
  int64_t keep_sink;
  int64_t keep_recent;
  double row_sparse;
} mie_sparse_block_estimate_args;
mie_status mie_sparse_block_estimate_init(mie_sparse_block_estimate_args *args, size_t size);
mie_status mie_sparse_block_estimate_outputs(const mie_sparse_block_estimate_args *args, mie_output_spec *specs,
    size_t count);
mie_status mie_sparse_block_estimate(const mie_context *context, const mie_sparse_block_estimate_args *args,
    const mie_tensor *outputs, size_t count);
typedef struct mie_ada_block_sparse_attention_args {
  size_t struct_size;
  const struct mie_tensor *query;
  const struct mie_tensor *key;
  const struct mie_tensor *value;
  const struct mie_tensor *sparse_mask;
  const struct mie_tensor *sparse_count_table;
  int64_t input_layout;
  int64_t sparse_size;
  int64_t num_heads;
  int64_t num_key_value_heads;
  double scale_value;
  int64_t causal;
  int64_t inner_precise;
  int64_t pre_tokens;
  int64_t next_tokens;
  const int64_t *actual_seq_lengths;
  size_t actual_seq_lengths_count;
  const int64_t *actual_seq_lengths_kv;
  size_t actual_seq_lengths_kv_count;
} mie_ada_block_sparse_attention_args;
mie_status mie_ada_block_sparse_attention_init(mie_ada_block_sparse_attention_args *args, size_t size);
mie_status mie_ada_block_sparse_attention_outputs(const mie_ada_block_sparse_attention_args *args,
    mie_output_spec *specs, size_t count);
mie_status mie_ada_block_sparse_attention(const mie_context *context, const mie_ada_block_sparse_attention_args *args,
    const mie_tensor *outputs, size_t count);
typedef struct mie_block_sparse_attention_args {
  size_t struct_size;
  const struct mie_tensor *query;
  const struct mie_tensor *key;
  const struct mie_tensor *value;
  const struct mie_tensor *block_sparse_mask;
  const int64_t *block_shape;
  size_t block_shape_count;
  int64_t q_input_layout;
  int64_t kv_input_layout;
  int64_t num_key_value_heads;
  double scale_value;
  int64_t inner_precise;
  const int64_t *actual_seq_lengths;
  size_t actual_seq_lengths_count;
  const int64_t *actual_seq_lengths_kv;
  size_t actual_seq_lengths_kv_count;
  int64_t softmax_lse_flag;
  const struct mie_tensor *q_dequant_scale;
  const struct mie_tensor *k_dequant_scale;
  const struct mie_tensor *v_dequant_scale;
  int64_t unrounded;
} mie_block_sparse_attention_args;
mie_status mie_block_sparse_attention_init(mie_block_sparse_attention_args *args, size_t size);
mie_status mie_block_sparse_attention_outputs(const mie_block_sparse_attention_args *args, mie_output_spec *specs,
    size_t count);
mie_status mie_block_sparse_attention(const mie_context *context, const mie_block_sparse_attention_args *args,
    const mie_tensor *outputs, size_t count);
typedef struct mie_adaln_args {
  size_t struct_size;
  const struct mie_tensor *x;
  const struct mie_tensor *scale;
  const struct mie_tensor *shift;
  const struct mie_tensor *weight;
  const struct mie_tensor *bias;
  double epsilon;
} mie_adaln_args;
mie_status mie_adaln_init(mie_adaln_args *args, size_t size);
mie_status mie_adaln_outputs(const mie_adaln_args *args, mie_output_spec *specs, size_t count);
mie_status mie_adaln(const mie_context *context, const mie_adaln_args *args, const mie_tensor *outputs, size_t count);
typedef struct mie_adaln_args mie_adaln_v2_args;
mie_status mie_adaln_v2_init(mie_adaln_v2_args *args, size_t size);
mie_status mie_adaln_v2_outputs(const mie_adaln_v2_args *args, mie_output_spec *specs, size_t count);
mie_status mie_adaln_v2(const mie_context *context, const mie_adaln_v2_args *args, const mie_tensor *outputs,
    size_t count);
typedef struct mie_layernorm_args {
  size_t struct_size;
  const struct mie_tensor *input;
  const int64_t *normalized_shape;
  size_t normalized_shape_count;
  const struct mie_tensor *weight;
  const struct mie_tensor *bias;
  double eps;
  int64_t impl_mode;
} mie_layernorm_args;
mie_status mie_layernorm_init(mie_layernorm_args *args, size_t size);
mie_status mie_layernorm_outputs(const mie_layernorm_args *args, mie_output_spec *specs, size_t count);
mie_status mie_layernorm(const mie_context *context, const mie_layernorm_args *args, const mie_tensor *outputs,
    size_t count);
typedef struct mie_npu_rms_norm_args {
  size_t struct_size;
  const struct mie_tensor *input;
  const struct mie_tensor *gamma;
  double epsilon;
} mie_npu_rms_norm_args;
mie_status mie_npu_rms_norm_init(mie_npu_rms_norm_args *args, size_t size);
mie_status mie_npu_rms_norm_outputs(const mie_npu_rms_norm_args *args, mie_output_spec *specs, size_t count);
mie_status mie_npu_rms_norm(const mie_context *context, const mie_npu_rms_norm_args *args, const mie_tensor *outputs,
    size_t count);
typedef struct mie_hstu_attention_args {
  size_t struct_size;
  const struct mie_tensor *q;
  const struct mie_tensor *k;
  const struct mie_tensor *v;
  const struct mie_tensor *seq_offset_q;
  const struct mie_tensor *seq_offset_k;
  int64_t max_seqlen_q;
  int64_t max_seqlen_k;
  const struct mie_tensor *rab;
  const struct mie_tensor *mask;
  double alpha;
  double scale;
  int64_t causal;
  const struct mie_tensor *num_context;
  const struct mie_tensor *num_target;
  int64_t target_group_size;
  int64_t max_attn_len;
  int64_t min_full_attn_seq_len;
  int64_t contextual_seq_len;
} mie_hstu_attention_args;
mie_status mie_hstu_attention_init(mie_hstu_attention_args *args, size_t size);
mie_status mie_hstu_attention_outputs(const mie_hstu_attention_args *args, mie_output_spec *specs, size_t count);
mie_status mie_hstu_attention(const mie_context *context, const mie_hstu_attention_args *args,
    const mie_tensor *outputs, size_t count);
typedef struct mie_hstu_attention_backward_args {
  size_t struct_size;
  const struct mie_tensor *grad;
  const struct mie_hstu_attention_args *forward;
  int64_t need_drab;
} mie_hstu_attention_backward_args;
mie_status mie_hstu_attention_backward_init(mie_hstu_attention_backward_args *args, size_t size);
mie_status mie_hstu_attention_backward_outputs(const mie_hstu_attention_backward_args *args, mie_output_spec *specs,
    size_t count);
mie_status mie_hstu_attention_backward(const mie_context *context, const mie_hstu_attention_backward_args *args,
    const mie_tensor *outputs, size_t count);
typedef struct mie_npu_sparse_flash_attention_grad_args {
  size_t struct_size;
  const struct mie_tensor *query;
  const struct mie_tensor *key;
  const struct mie_tensor *value;
  const struct mie_tensor *sparse_indices;
  const struct mie_tensor *d_out;
  const struct mie_tensor *out;
  const struct mie_tensor *softmax_max;
  const struct mie_tensor *softmax_sum;
  double scale_value;
  int64_t sparse_block_size;
  const struct mie_tensor *query_rope;
  const struct mie_tensor *key_rope;
  const struct mie_tensor *actual_seq_qlen;
  const struct mie_tensor *actual_seq_kvlen;
  int64_t layout;
  int64_t sparse_mode;
  int64_t pre_tokens;
  int64_t next_tokens;
  int64_t attention_mode;
  int64_t skip_holes;
  const struct mie_tensor *d_lse;
  const struct mie_tensor *sinks;
} mie_npu_sparse_flash_attention_grad_args;
mie_status mie_npu_sparse_flash_attention_grad_init(mie_npu_sparse_flash_attention_grad_args *args, size_t size);
mie_status mie_npu_sparse_flash_attention_grad_outputs(const mie_npu_sparse_flash_attention_grad_args *args,
    mie_output_spec *specs, size_t count);
mie_status mie_npu_sparse_flash_attention_grad(const mie_context *context,
    const mie_npu_sparse_flash_attention_grad_args *args, const mie_tensor *outputs, size_t count);
typedef struct mie_sparse_flash_mla_grad_args {
  size_t struct_size;
  const struct mie_tensor *q;
  const struct mie_tensor *dout;
  const struct mie_tensor *attn_out;
  const struct mie_tensor *softmax_lse;
  const struct mie_tensor *ori_kv;
  const struct mie_tensor *cmp_kv;
  const struct mie_tensor *ori_sparse_indices;
  const struct mie_tensor *cmp_sparse_indices;
  const struct mie_tensor *cu_seqlens_q;
  const struct mie_tensor *cu_seqlens_ori_kv;
  const struct mie_tensor *cu_seqlens_cmp_kv;
  const struct mie_tensor *seqused_q;
  const struct mie_tensor *seqused_ori_kv;
  const struct mie_tensor *seqused_cmp_kv;
  const struct mie_tensor *cmp_residual_kv;
  const struct mie_tensor *ori_topk_length;
  const struct mie_tensor *cmp_topk_length;
  const struct mie_tensor *sinks;
  int64_t has_softmax_scale;
  double softmax_scale;
  int64_t has_cmp_ratio;
  int64_t cmp_ratio;
  int64_t ori_mask_mode;
  int64_t cmp_mask_mode;
  int64_t ori_win_left;
  int64_t ori_win_right;
  int64_t layout_q;
  int64_t layout_kv;
  int64_t skip_holes;
  const struct mie_tensor *d_lse;
} mie_sparse_flash_mla_grad_args;
mie_status mie_sparse_flash_mla_grad_init(mie_sparse_flash_mla_grad_args *args, size_t size);
mie_status mie_sparse_flash_mla_grad_outputs(const mie_sparse_flash_mla_grad_args *args, mie_output_spec *specs,
    size_t count);
mie_status mie_sparse_flash_mla_grad(const mie_context *context, const mie_sparse_flash_mla_grad_args *args,
    const mie_tensor *outputs, size_t count);
typedef struct mie_npu_block_sparse_attention_backward_args {
  size_t struct_size;
  const struct mie_tensor *d_out;
  const struct mie_tensor *query;
  const struct mie_tensor *key;
  const struct mie_tensor *value;
  const struct mie_tensor *attention_out;
  const struct mie_tensor *softmax_lse;
  const struct mie_tensor *block_sparse_mask;
  const int64_t *block_shape;
  size_t block_shape_count;
  const int64_t *actual_seq_lengths;
  size_t actual_seq_lengths_count;
  const int64_t *actual_seq_lengths_kv;
  size_t actual_seq_lengths_kv_count;
  int64_t q_input_layout;
  int64_t kv_input_layout;
  int64_t num_key_value_heads;
  double scale_value;
  const struct mie_tensor *d_lse;
} mie_npu_block_sparse_attention_backward_args;
mie_status mie_npu_block_sparse_attention_backward_init(mie_npu_block_sparse_attention_backward_args *args,
    size_t size);
mie_status mie_npu_block_sparse_attention_backward_outputs(const mie_npu_block_sparse_attention_backward_args *args,
    mie_output_spec *specs, size_t count);
mie_status mie_npu_block_sparse_attention_backward(const mie_context *context,
    const mie_npu_block_sparse_attention_backward_args *args, const mie_tensor *outputs, size_t count);
typedef struct mie_npu_sparse_lightning_indexer_grad_kl_loss_args {
  size_t struct_size;
  const struct mie_tensor *query;
  const struct mie_tensor *key;
  const struct mie_tensor *query_index;
  const struct mie_tensor *key_index;
  const struct mie_tensor *weights;
  const struct mie_tensor *sparse_indices;
  const struct mie_tensor *softmax_max;
  const struct mie_tensor *softmax_sum;
  double scale_value;
  const struct mie_tensor *query_rope;
  const struct mie_tensor *key_rope;
  const int64_t *actual_seq_qlen;
  size_t actual_seq_qlen_count;
  const int64_t *actual_seq_klen;
  size_t actual_seq_klen_count;
  int64_t layout;
  int64_t sparse_mode;
  int64_t pre_tokens;
  int64_t next_tokens;
  const struct mie_tensor *sinks;
  int64_t skip_holes;
  int64_t unrounded;
} mie_npu_sparse_lightning_indexer_grad_kl_loss_args;
mie_status mie_npu_sparse_lightning_indexer_grad_kl_loss_init(mie_npu_sparse_lightning_indexer_grad_kl_loss_args *args,
    size_t size);
mie_status mie_npu_sparse_lightning_indexer_grad_kl_loss_outputs(const mie_npu_sparse_lightning_indexer_grad_kl_loss_args *args,
    mie_output_spec *specs, size_t count);
mie_status mie_npu_sparse_lightning_indexer_grad_kl_loss(const mie_context *context,
    const mie_npu_sparse_lightning_indexer_grad_kl_loss_args *args, const mie_tensor *outputs, size_t count);
typedef struct mie_npu_dense_lightning_indexer_grad_kl_loss_args {
  size_t struct_size;
  const struct mie_tensor *query;
  const struct mie_tensor *key;
  const struct mie_tensor *query_index;
  const struct mie_tensor *key_index;
  const struct mie_tensor *weights;
  const struct mie_tensor *softmax_max;
  const struct mie_tensor *softmax_sum;
  const struct mie_tensor *softmax_max_index;
  const struct mie_tensor *softmax_sum_index;
  double scale_value;
  const struct mie_tensor *query_rope;
  const struct mie_tensor *key_rope;
  const int64_t *actual_seq_qlen;
  size_t actual_seq_qlen_count;
  const int64_t *actual_seq_klen;
  size_t actual_seq_klen_count;
  int64_t layout;
  int64_t sparse_mode;
  int64_t pre_tokens;
  int64_t next_tokens;
  int64_t unrounded;
} mie_npu_dense_lightning_indexer_grad_kl_loss_args;
mie_status mie_npu_dense_lightning_indexer_grad_kl_loss_init(mie_npu_dense_lightning_indexer_grad_kl_loss_args *args,
    size_t size);
mie_status mie_npu_dense_lightning_indexer_grad_kl_loss_outputs(const mie_npu_dense_lightning_indexer_grad_kl_loss_args *args,
    mie_output_spec *specs, size_t count);
mie_status mie_npu_dense_lightning_indexer_grad_kl_loss(const mie_context *context,
    const mie_npu_dense_lightning_indexer_grad_kl_loss_args *args, const mie_tensor *outputs, size_t count);
typedef struct mie_attention_backward_args {
  size_t struct_size;
  const struct mie_tensor *d_out;
  const struct mie_tensor *out;
  const struct mie_tensor *statistics;
  const struct mie_tensor *query;
  const struct mie_tensor *key;
  const struct mie_tensor *value;
  const struct mie_tensor *attn_mask;
  int64_t is_causal;
  int64_t has_scale;
  double scale;
  const struct mie_tensor *d_lse;
} mie_attention_backward_args;
mie_status mie_attention_backward_init(mie_attention_backward_args *args, size_t size);
mie_status mie_attention_backward_outputs(const mie_attention_backward_args *args, mie_output_spec *specs,
    size_t count);
mie_status mie_attention_backward(const mie_context *context, const mie_attention_backward_args *args,
    const mie_tensor *outputs, size_t count);
typedef struct mie_linear_args {
  size_t struct_size;
  const struct mie_tensor *x;
  const struct mie_tensor *weight;
  const struct mie_tensor *scale;
  const struct mie_tensor *bias;
  int64_t transposed;
} mie_linear_args;
mie_status mie_linear_init(mie_linear_args *args, size_t size);
mie_status mie_linear_outputs(const mie_linear_args *args, mie_output_spec *specs, size_t count);
mie_status mie_linear(const mie_context *context, const mie_linear_args *args, const mie_tensor *outputs, size_t count);
typedef struct mie_experts_args {
  size_t struct_size;
  const struct mie_tensor *x;
  const struct mie_tensor *topk_ids;
  const struct mie_tensor *topk_weights;
  const struct mie_tensor *gate_up;
  const struct mie_tensor *down;
  const struct mie_tensor *gate_up_scale;
  const struct mie_tensor *down_scale;
  const struct mie_tensor *gate_up_bias;
  const struct mie_tensor *down_bias;
  const char *activation;
  int64_t has_limit;
  double limit;
} mie_experts_args;
mie_status mie_experts_init(mie_experts_args *args, size_t size);
mie_status mie_experts_outputs(const mie_experts_args *args, mie_output_spec *specs, size_t count);
mie_status mie_experts(const mie_context *context, const mie_experts_args *args, const mie_tensor *outputs,
    size_t count);
typedef struct mie_experts_backward_args {
  size_t struct_size;
  const struct mie_tensor *grad;
  const struct mie_experts_args *forward;
} mie_experts_backward_args;
mie_status mie_experts_backward_init(mie_experts_backward_args *args, size_t size);
mie_status mie_experts_backward_outputs(const mie_experts_backward_args *args, mie_output_spec *specs, size_t count);
mie_status mie_experts_backward(const mie_context *context, const mie_experts_backward_args *args,
    const mie_tensor *outputs, size_t count);
typedef struct mie_hyper_connection_args {
  size_t struct_size;
  const struct mie_tensor *streams;
  const struct mie_tensor *weight;
  const struct mie_tensor *scale;
  const struct mie_tensor *bias;
  int64_t iterations;
  double epsilon;
  double norm_epsilon;
} mie_hyper_connection_args;
mie_status mie_hyper_connection_init(mie_hyper_connection_args *args, size_t size);
mie_status mie_hyper_connection_outputs(const mie_hyper_connection_args *args, mie_output_spec *specs, size_t count);
mie_status mie_hyper_connection(const mie_context *context, const mie_hyper_connection_args *args,
    const mie_tensor *outputs, size_t count);
typedef struct mie_npu_mla_process_args {
  size_t struct_size;
  const struct mie_tensor *input;
  const struct mie_tensor *gamma0;
  const struct mie_tensor *beta0;
  const struct mie_tensor *wdqkv;
  const struct mie_tensor *descale0;
  const struct mie_tensor *gamma1;
  const struct mie_tensor *beta1;
  const struct mie_tensor *wuq;
  const struct mie_tensor *descale1;
  const struct mie_tensor *gamma2;
  const struct mie_tensor *cos;
  const struct mie_tensor *sin;
  const struct mie_tensor *wuk;
  struct mie_tensor *kv_cache;
  struct mie_tensor *kv_cache_rope;
  const struct mie_tensor *slotmapping;
  const struct mie_tensor *quant_scale0;
  const struct mie_tensor *quant_offset0;
  const struct mie_tensor *bias0;
  const struct mie_tensor *quant_scale1;
  const struct mie_tensor *quant_offset1;
  const struct mie_tensor *bias1;
  const struct mie_tensor *ctkv_scale;
  const struct mie_tensor *q_nope_scale;
  const char *cache_mode_opt;
  const char *quant_mode_opt;
} mie_npu_mla_process_args;
mie_status mie_npu_mla_process_init(mie_npu_mla_process_args *args, size_t size);
mie_status mie_npu_mla_process_outputs(const mie_npu_mla_process_args *args, mie_output_spec *specs, size_t count);
mie_status mie_npu_mla_process(const mie_context *context, const mie_npu_mla_process_args *args,
    const mie_tensor *outputs, size_t count);
typedef struct mie_apply_top_k_top_p_custom_args {
  size_t struct_size;
  const struct mie_tensor *logits;
  const struct mie_tensor *p;
  const struct mie_tensor *k;
  struct mie_tensor *out;
} mie_apply_top_k_top_p_custom_args;
mie_status mie_apply_top_k_top_p_custom_init(mie_apply_top_k_top_p_custom_args *args, size_t size);
mie_status mie_apply_top_k_top_p_custom_outputs(const mie_apply_top_k_top_p_custom_args *args, mie_output_spec *specs,
    size_t count);
mie_status mie_apply_top_k_top_p_custom(const mie_context *context, const mie_apply_top_k_top_p_custom_args *args,
    const mie_tensor *outputs, size_t count);
#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus
#endif
