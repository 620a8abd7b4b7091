/* What the second release adds to ../v1/mie_ops.h: its new constants and functions, and whole structs that are new or
 * have grown, each as the generated header spells it. */

#define MIE_PRECISION_EXACT 0
#define MIE_PRECISION_FAST 1
#define MIE_FLOAT8_E8M0FNU 14
#define MIE_UNSET -1

typedef struct mie_launch mie_launch;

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

typedef struct mie_hstu_attention_backward_args {
  size_t struct_size;
  const struct mie_tensor *grad;
  const struct mie_hstu_attention_args *forward;
  int64_t need_drab;
} mie_hstu_attention_backward_args;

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

typedef struct mie_npu_rms_norm_args {
  size_t struct_size;
  const struct mie_tensor *input;
  const struct mie_tensor *gamma;
  double epsilon;
} mie_npu_rms_norm_args;

typedef struct mie_npu_rotary_mul_args {
  size_t struct_size;
  const struct mie_tensor *input;
  const struct mie_tensor *r1;
  const struct mie_tensor *r2;
  const char *rotary_mode;
  const struct mie_tensor *rotate;
} mie_npu_rotary_mul_args;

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

typedef struct mie_attention_args {
  size_t struct_size;
  const struct mie_tensor *query;
  const struct mie_tensor *key;
  const struct mie_tensor *value;
  const struct mie_tensor *attn_mask;
  int64_t is_causal;
  int64_t has_scale;
  double scale;
} mie_attention_args;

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
} mie_npu_sparse_flash_attention_grad_args;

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
} mie_sparse_flash_mla_grad_args;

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
} mie_npu_block_sparse_attention_backward_args;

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
} mie_npu_sparse_lightning_indexer_grad_kl_loss_args;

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
} mie_npu_dense_lightning_indexer_grad_kl_loss_args;

mie_status mie_launch_run(struct mie_launch *launch);

void mie_launch_discard(struct mie_launch *launch);

const char *mie_last_warning(void);

mie_status mie_sparse_flash_mla_init(struct mie_sparse_flash_mla_args *args, size_t size);

mie_status mie_sparse_flash_mla_outputs(const struct mie_sparse_flash_mla_args *args,
                                        struct mie_output_spec *specs,
                                        size_t count);

mie_status mie_sparse_flash_mla(const struct mie_context *context,
                                const struct mie_sparse_flash_mla_args *args,
                                const struct mie_tensor *outputs,
                                size_t count);

mie_status mie_norm_rope_cache_init(struct mie_norm_rope_cache_args *args, size_t size);

mie_status mie_norm_rope_cache_outputs(const struct mie_norm_rope_cache_args *args,
                                       struct mie_output_spec *specs,
                                       size_t count);

mie_status mie_norm_rope_cache(const struct mie_context *context,
                               const struct mie_norm_rope_cache_args *args,
                               const struct mie_tensor *outputs,
                               size_t count);

mie_status mie_npu_rms_norm_init(struct mie_npu_rms_norm_args *args, size_t size);

mie_status mie_npu_rms_norm_outputs(const struct mie_npu_rms_norm_args *args,
                                    struct mie_output_spec *specs,
                                    size_t count);

mie_status mie_npu_rms_norm(const struct mie_context *context,
                            const struct mie_npu_rms_norm_args *args,
                            const struct mie_tensor *outputs,
                            size_t count);

mie_status mie_npu_rotary_mul_init(struct mie_npu_rotary_mul_args *args, size_t size);

mie_status mie_npu_rotary_mul_outputs(const struct mie_npu_rotary_mul_args *args,
                                      struct mie_output_spec *specs,
                                      size_t count);

mie_status mie_npu_rotary_mul(const struct mie_context *context,
                              const struct mie_npu_rotary_mul_args *args,
                              const struct mie_tensor *outputs,
                              size_t count);

mie_status mie_compressor_init(struct mie_compressor_args *args, size_t size);

mie_status mie_compressor_outputs(const struct mie_compressor_args *args, struct mie_output_spec *specs, size_t count);

mie_status mie_compressor(const struct mie_context *context,
                          const struct mie_compressor_args *args,
                          const struct mie_tensor *outputs,
                          size_t count);

mie_status mie_attention_init(struct mie_attention_args *args, size_t size);

mie_status mie_attention_outputs(const struct mie_attention_args *args, struct mie_output_spec *specs, size_t count);

mie_status mie_attention(const struct mie_context *context,
                         const struct mie_attention_args *args,
                         const struct mie_tensor *outputs,
                         size_t count);

mie_status mie_npu_sparse_flash_attention_grad_init(struct mie_npu_sparse_flash_attention_grad_args *args, size_t size);

mie_status mie_npu_sparse_flash_attention_grad_outputs(const struct mie_npu_sparse_flash_attention_grad_args *args,
                                                       struct mie_output_spec *specs,
                                                       size_t count);

mie_status mie_npu_sparse_flash_attention_grad(const struct mie_context *context,
                                               const struct mie_npu_sparse_flash_attention_grad_args *args,
                                               const struct mie_tensor *outputs,
                                               size_t count);

mie_status mie_sparse_flash_mla_grad_init(struct mie_sparse_flash_mla_grad_args *args, size_t size);

mie_status mie_sparse_flash_mla_grad_outputs(const struct mie_sparse_flash_mla_grad_args *args,
                                             struct mie_output_spec *specs,
                                             size_t count);

mie_status mie_sparse_flash_mla_grad(const struct mie_context *context,
                                     const struct mie_sparse_flash_mla_grad_args *args,
                                     const struct mie_tensor *outputs,
                                     size_t count);

mie_status mie_npu_block_sparse_attention_backward_init(struct mie_npu_block_sparse_attention_backward_args *args,
                                                        size_t size);

mie_status mie_npu_block_sparse_attention_backward_outputs(const struct mie_npu_block_sparse_attention_backward_args *args,
                                                           struct mie_output_spec *specs,
                                                           size_t count);

mie_status mie_npu_block_sparse_attention_backward(const struct mie_context *context,
                                                   const struct mie_npu_block_sparse_attention_backward_args *args,
                                                   const struct mie_tensor *outputs,
                                                   size_t count);

mie_status mie_npu_sparse_lightning_indexer_grad_kl_loss_init(struct mie_npu_sparse_lightning_indexer_grad_kl_loss_args *args,
                                                              size_t size);

mie_status mie_npu_sparse_lightning_indexer_grad_kl_loss_outputs(const struct mie_npu_sparse_lightning_indexer_grad_kl_loss_args *args,
                                                                 struct mie_output_spec *specs,
                                                                 size_t count);

mie_status mie_npu_sparse_lightning_indexer_grad_kl_loss(const struct mie_context *context,
                                                         const struct mie_npu_sparse_lightning_indexer_grad_kl_loss_args *args,
                                                         const struct mie_tensor *outputs,
                                                         size_t count);

mie_status mie_npu_dense_lightning_indexer_grad_kl_loss_init(struct mie_npu_dense_lightning_indexer_grad_kl_loss_args *args,
                                                             size_t size);

mie_status mie_npu_dense_lightning_indexer_grad_kl_loss_outputs(const struct mie_npu_dense_lightning_indexer_grad_kl_loss_args *args,
                                                                struct mie_output_spec *specs,
                                                                size_t count);

mie_status mie_npu_dense_lightning_indexer_grad_kl_loss(const struct mie_context *context,
                                                        const struct mie_npu_dense_lightning_indexer_grad_kl_loss_args *args,
                                                        const struct mie_tensor *outputs,
                                                        size_t count);
