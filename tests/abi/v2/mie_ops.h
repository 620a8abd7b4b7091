/* What the second release adds to ../v1/mie_ops.h: its new constants and functions, and whole structs that are new or
 * have grown, each as the generated header spells it. */

#define MIE_UNSET -1
#define MIE_PRECISION_EXACT 0
#define MIE_PRECISION_FAST 1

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

mie_status mie_launch_run(struct mie_launch *launch);

void mie_launch_discard(struct mie_launch *launch);

const char *mie_last_warning(void);
