/* Pins every default, apart from the declarations, and gets from every operator an answer small enough to work out on
 * paper. Each call uses its struct as it was first released. A new field with a default other than 0 must be listed
 * here; a change that needs any other edit breaks users. */

#include <math.h>

#include "../c/support.h"

#define LN_3 1.0986122886681098
#define LN_4 1.3862943611198906

static size_t operators_run;

/* Structs may have grown since. C99 has no static assertion. */
#define RELEASED_SIZE(type, size) (void)sizeof(struct { int released_size : sizeof(type) >= size ? 1 : -1; })

/* Sets up a struct as a program does whose header has only its first `size` bytes. The rest is rubbish. */
#define INIT_AS_RELEASED(op, args, size) \
  RELEASED_SIZE(op##_args, size);        \
  memset(&args, 0x5a, sizeof args);      \
  OK(op##_init(&args, size))

/* The library's defaults must be the listed fields and zeros. Then declares `args`. */
#define DEFAULTS(op, size, ...)                                                                 \
  op##_args given, args;                                                                        \
  OK(op##_init(&given, sizeof given));                                                          \
  CHECK(!memcmp(&given, &(op##_args){.struct_size = sizeof given, __VA_ARGS__}, sizeof given)); \
  INIT_AS_RELEASED(op, args, size)

/* A default string lies in the library. */
#define TEXT(field, text) .field = strcmp(given.field, text) ? NULL : given.field

#define RUN(op, n)                                                      \
  OK(mie_operator_support(&#op[strlen("mie_")], MIE_DEVICE_CPU, NULL)); \
  OUTPUTS(out, op, args, n);                                            \
  OK(op(NULL, &args, out.tensors, n));                                  \
  operators_run++

#define EXPECT(at, wanted) check_at(matches(&out.tensors[at], out.bytes[at], wanted), #wanted, __FILE__, __LINE__)
#define EMPTY TENSOR(MIE_FLOAT, 32, NULL, SHAPE(0))

/* The same dtype and shape; f32 values within a few roundings, and others exactly. */
static int matches(const mie_tensor* ours, size_t bytes, const mie_tensor* wanted) {
  if (memcmp(&ours->dtype, &wanted->dtype, sizeof ours->dtype) || ours->ndim != wanted->ndim) return 0;
  if (memcmp(ours->shape, wanted->shape, (size_t)ours->ndim * sizeof(int64_t))) return 0;
  if (ours->dtype.code != MIE_FLOAT || ours->dtype.bits != 32) return !memcmp(ours->data, wanted->data, bytes);
  for (size_t at = 0; at < bytes / sizeof(float); at++) {
    const float got = ((const float*)ours->data)[at], want = ((const float*)wanted->data)[at];
    if (got != want && !(isfinite(want) && fabsf(got - want) <= 2e-6f * fabsf(want))) {
      fprintf(stderr, "element %zu is %.9g, but should be %.9g\n", at, got, want);
      return 0;
    }
  }
  return 1;
}

static void shared_structs(void) {
  CHECK(sizeof(mie_device) == 8 && offsetof(mie_device, device_id) == 4);
  CHECK(sizeof(mie_dtype) == 4 && offsetof(mie_dtype, bits) == 1 && offsetof(mie_dtype, lanes) == 2);
  /* DLTensor's layout. */
  CHECK(sizeof(mie_tensor) == 48 && offsetof(mie_tensor, device) == 8 && offsetof(mie_tensor, ndim) == 16);
  CHECK(offsetof(mie_tensor, dtype) == 20 && offsetof(mie_tensor, shape) == 24);
  CHECK(offsetof(mie_tensor, strides) == 32 && offsetof(mie_tensor, byte_offset) == 40);
  CHECK(sizeof(mie_output_spec) == 72 && offsetof(mie_output_spec, ndim) == 4 && offsetof(mie_output_spec, shape) == 8);

  mie_context context;
  RELEASED_SIZE(mie_context, 56);
  OK(mie_context_init(&context, sizeof context));
  CHECK(!memcmp(&context, &(mie_context){.struct_size = sizeof context}, sizeof context));
  CHECK(mie_abi_version() == 1);
}

/* Two heads along the axes, weighted 1 and 2, give the three keys scores of 3, 4 and 2. */
#define INDEXER_INPUTS(key_shape)                  \
  args.query = F32(SHAPE(1, 1, 2, 2), 1, 0, 0, 1); \
  args.weights = F32(SHAPE(1, 1, 2), 1, 2);        \
  args.key = F32(SHAPE key_shape, 1, 1, 4, -1, -1, 1)

static void npu_lightning_indexer(void) {
  DEFAULTS(mie_npu_lightning_indexer, 88, .layout_key = MIE_LAYOUT_PA_BSND, .selected_count = 2048, .sparse_mode = 3);
  INDEXER_INPUTS((3, 1, 1, 2));
  args.block_table = I32(SHAPE(1, 3), 2, 0, 1);
  args.actual_seq_lengths_key = I32(SHAPE(1), 3);
  args.selected_count = 4;
  RUN(mie_npu_lightning_indexer, 1);
  EXPECT(0, I32(SHAPE(1, 1, 1, 4), 2, 1, 0, -1));
  release(&out);
}

static void lightning_indexer(void) {
  DEFAULTS(mie_lightning_indexer, 128, .sparse_count = 2048, .sparse_mode = 3, .pre_tokens = INT64_MAX,
           .next_tokens = INT64_MAX, .cmp_ratio = 1, .return_value = 1, TEXT(key_format, ""));
  INDEXER_INPUTS((1, 3, 1, 2));
  args.sparse_count = 4;
  RUN(mie_lightning_indexer, 2);
  EXPECT(0, I32(SHAPE(1, 1, 1, 4), 1, 0, 2, -1));
  EXPECT(1, F32(SHAPE(1, 1, 1, 4), 4, 3, 2, -INFINITY));
  release(&out);
}

static void lightning_indexer_grad(void) {
  DEFAULTS(mie_lightning_indexer_grad, 104, .sparse_mode = 3, .pre_tokens = INT64_MAX, .next_tokens = INT64_MAX,
           .cmp_ratio = 1);
  INDEXER_INPUTS((1, 3, 1, 2));
  args.sparse_indices = I32(SHAPE(1, 1, 1, 2), 1, 0);
  args.dy = F32(SHAPE(1, 1, 1, 2), 1, 1);
  RUN(mie_lightning_indexer_grad, 3);
  EXPECT(0, F32(SHAPE(1, 1, 2, 2), 5, 0, 2, 2));
  EXPECT(1, F32(SHAPE(1, 3, 1, 2), 1, 2, 1, 0, 0, 0));
  EXPECT(2, F32(SHAPE(1, 1, 2), 5, 1));
  release(&out);
}

/* At a scale of ln 3 the first two keys get weights of 1/4 and 3/4. Each operator leaves out the third in its own way.
 */
#define ATTENTION_INPUTS(key_shape)                  \
  args.query = F32(SHAPE(1, 1, 1, 2), 1, 0);         \
  args.key = F32(SHAPE key_shape, 0, 0, 1, 0, 5, 0); \
  args.value = F32(SHAPE key_shape, 4, 0, 0, 8, 100, 100)
#define ATTENDED F32(SHAPE(1, 1, 1, 2), 1, 6)

static void npu_sparse_flash_attention(void) {
  DEFAULTS(mie_npu_sparse_flash_attention, 160, .scale_value = 1, .sparse_block_size = 1, .sparse_mode = 3,
           .pre_tokens = INT64_MAX, .next_tokens = INT64_MAX, .skip_holes = MIE_UNSET, TEXT(kv_format, ""));
  ATTENTION_INPUTS((1, 3, 1, 2));
  args.sparse_indices = I32(SHAPE(1, 1, 1, 3), 1, 0, -1);
  args.scale_value = LN_3;
  args.return_softmax_lse = 1;
  RUN(mie_npu_sparse_flash_attention, 3);
  EXPECT(0, ATTENDED);
  EXPECT(1, F32(SHAPE(1, 1, 1, 1), LN_3));
  EXPECT(2, F32(SHAPE(1, 1, 1, 1), 4.0 / 3));
  release(&out);
}

static void la(void) {
  DEFAULTS(mie_la, 112, .scale_value = 1, .head_num = 2, .input_layout = MIE_LAYOUT_BNSD, .keep_prob = 1,
           .pre_tokens = INT32_MAX, .next_tokens = 1, .is_high_precision = 1);
  ATTENTION_INPUTS((1, 1, 3, 2));
  args.scale_value = LN_3;
  args.head_num = 1;
  args.pre_tokens = 1;
  RUN(mie_la, 2);
  EXPECT(0, F32(SHAPE(1, 1, 1), LN_4));
  EXPECT(1, ATTENDED);
  release(&out);
}

static void la_preprocess(void) {
  DEFAULTS(mie_la_preprocess, 40, .align_len = 256);
  args.query = F32(SHAPE(1, 1, 2, 1), 1, 2);
  args.key = F32(SHAPE(1, 1, 2, 1), -1, -2);
  args.value = F32(SHAPE(1, 2, 2, 1), 1, 2, 4, 8);
  args.align_len = 2;
  RUN(mie_la_preprocess, 3);
  EXPECT(0, TENSOR(MIE_FLOAT, 16, ARRAY(uint16_t, 0x3c00, 0, 0x4000, 0), SHAPE(1, 2, 2, 1)));
  EXPECT(1, TENSOR(MIE_FLOAT, 16, ARRAY(uint16_t, 0xbc00, 0, 0xc000, 0), SHAPE(1, 2, 2, 1)));
  EXPECT(2, TENSOR(MIE_FLOAT, 16, ARRAY(uint16_t, 0x3c00, 0x4400, 0x4000, 0x4800), SHAPE(1, 2, 2, 1)));
  release(&out);
}

static void rainfusionattention(void) {
  DEFAULTS(mie_rainfusionattention, 168, .q_input_layout = MIE_LAYOUT_TND, .kv_input_layout = MIE_LAYOUT_TND,
           .head_num = 1, .scale = 1, .inner_precise = 1);
  ATTENTION_INPUTS((1, 1, 3, 2));
  args.select_idx = I32(SHAPE(1, 1, 2), 0, 1);
  args.select_num_idx = I32(SHAPE(1, 1), 1);
  args.blockshape = ARRAY(int64_t, 1, 2);
  args.blockshape_count = 2;
  args.q_input_layout = args.kv_input_layout = MIE_LAYOUT_BNSD;
  args.scale = LN_3;
  RUN(mie_rainfusionattention, 2);
  EXPECT(0, ATTENDED);
  EXPECT(1, F32(SHAPE(1, 1, 1), LN_4));
  release(&out);
}

static void block_sparse_attention(void) {
  DEFAULTS(mie_block_sparse_attention, 160, .q_input_layout = MIE_LAYOUT_BNSD, .kv_input_layout = MIE_LAYOUT_BNSD,
           .num_key_value_heads = 1, .scale_value = 1);
  ATTENTION_INPUTS((1, 1, 3, 2));
  args.block_sparse_mask = I8(SHAPE(1, 1, 1, 2), 1, 0);
  args.block_shape = ARRAY(int64_t, 1, 2);
  args.block_shape_count = 2;
  args.scale_value = LN_3;
  RUN(mie_block_sparse_attention, 2);
  EXPECT(0, ATTENDED);
  EXPECT(1, F32(SHAPE(1, 1, 1, 1), LN_4));
  release(&out);
}

static void ada_block_sparse_attention(void) {
  DEFAULTS(mie_ada_block_sparse_attention, 152, .input_layout = MIE_LAYOUT_BNSD, .sparse_size = 128, .num_heads = 1,
           .num_key_value_heads = 1, .scale_value = 1, .causal = 1, .inner_precise = 1, .pre_tokens = 214748647);
  ATTENTION_INPUTS((1, 1, 3, 2));
  args.sparse_mask = I8(SHAPE(1, 1, 1, 2), 1, 1);
  args.sparse_count_table = I32(SHAPE(1, 1, 1), 1);
  args.sparse_size = 2;
  args.scale_value = LN_3;
  args.causal = 0;
  RUN(mie_ada_block_sparse_attention, 1);
  EXPECT(0, ATTENDED);
  release(&out);
}

/* The third key has nearly all the weight. The first and last blocks are always kept. */
static void sparse_block_estimate(void) {
  DEFAULTS(mie_sparse_block_estimate, 144, .input_layout = MIE_LAYOUT_BNSD, .stride = 8, .sparse_size = 128,
           .num_heads = 1, .num_key_value_heads = 1, .scale_value = 1, .threshold = 1, .causal = 1, .keep_sink = 1,
           .keep_recent = 1, .row_sparse = 1);
  args.query = F32(SHAPE(1, 1, 1, 1), 1);
  args.key = F32(SHAPE(1, 1, 4, 1), 0, 0, 5, 0);
  args.stride = args.sparse_size = 1;
  args.threshold = 0.5;
  args.causal = 0;
  RUN(mie_sparse_block_estimate, 2);
  EXPECT(0, I8(SHAPE(1, 1, 1, 32), 1, 0, 1, 1, [31] = 0));
  EXPECT(1, I32(SHAPE(1, 1, 1), 3));
  release(&out);
}

/* The first row is outside the window. At the default scale of 1/2 the others weigh 1 and 3, and the sink 4. */
#define WINDOW_INPUTS                                                       \
  args.q = F32(SHAPE(1, 1, 4), 2 * LN_3, 0, 0, 0);                          \
  args.ori_kv = F32(SHAPE(1, 3, 1, 4), 9, 9, 9, 9, 0, 4, 0, 0, 1, 0, 8, 0); \
  args.ori_block_table = I32(SHAPE(1, 1), 0);                               \
  args.seqused_kv = I32(SHAPE(1), 3);                                       \
  args.cu_seqlens_q = I32(SHAPE(2), 0, 1);                                  \
  args.sinks = F32(SHAPE(1), LN_4);                                         \
  args.win_size = 2

static void sliding_window_attention(void) {
  DEFAULTS(mie_sliding_window_attention, 64, .win_size = 128);
  WINDOW_INPUTS;
  RUN(mie_sliding_window_attention, 1);
  EXPECT(0, F32(SHAPE(1, 1, 4), 0.375, 0.5, 3, 0));
  release(&out);
}

/* At a scale of 1 the window's rows weigh 1 and 9, the sink 4 and the compressed row 1. */
static void sparse_window_attention(void) {
  DEFAULTS(mie_sparse_window_attention, 112, .win_size = 128, .cmp_ratio = 4, .skip_holes = MIE_UNSET);
  WINDOW_INPUTS;
  args.cmp_kv = F32(SHAPE(1, 1, 1, 4), 0, 0, 0, 3);
  args.cmp_block_table = I32(SHAPE(1, 1), 0);
  args.cmp_sparse_indices = I32(SHAPE(1, 1, 2), 0, -1);
  args.cmp_ratio = 3;
  args.has_scale = 1;
  args.scale = 1;
  RUN(mie_sparse_window_attention, 1);
  EXPECT(0, F32(SHAPE(1, 1, 4), 9.0 / 15, 4.0 / 15, 72.0 / 15, 3.0 / 15));
  release(&out);
}

/* out = scale * silu(alpha * q * k) * v = 2 * silu(1) * 3 */
#define HSTU_INPUTS(hstu)                                      \
  hstu.q = F32(SHAPE(1, 1, 1), 1);                             \
  hstu.k = F32(SHAPE(1, 1, 1), 2);                             \
  hstu.v = F32(SHAPE(1, 1, 1), 3);                             \
  hstu.seq_offset_q = hstu.seq_offset_k = I32(SHAPE(2), 0, 1); \
  hstu.max_seqlen_q = hstu.max_seqlen_k = 1;                   \
  hstu.alpha = 0.5;                                            \
  hstu.scale = 2
#define SILU_1 0.7310585786300049
#define SILU_SLOPE_1 (SILU_1 * (2 - SILU_1))

static void hstu_attention(void) {
  DEFAULTS(mie_hstu_attention, 128, .alpha = 1, .target_group_size = 1);
  HSTU_INPUTS(args);
  RUN(mie_hstu_attention, 1);
  EXPECT(0, F32(SHAPE(1, 1, 1), 6 * SILU_1));
  release(&out);
}

static void hstu_attention_backward(void) {
  DEFAULTS(mie_hstu_attention_backward, 24, .need_drab = 1);
  mie_hstu_attention_args forward;
  INIT_AS_RELEASED(mie_hstu_attention, forward, 128);
  HSTU_INPUTS(forward);
  args.forward = &forward;
  args.grad = F32(SHAPE(1, 1, 1), 1);
  RUN(mie_hstu_attention_backward, 4);
  EXPECT(0, F32(SHAPE(1, 1, 1), 6 * SILU_SLOPE_1));
  EXPECT(1, F32(SHAPE(1, 1, 1), 3 * SILU_SLOPE_1));
  EXPECT(2, F32(SHAPE(1, 1, 1), 2 * SILU_1));
  EXPECT(3, EMPTY);
  release(&out);
}

/* The mean is 3 and the variance 4, so an epsilon of 12 normalises the row to (-1/2, 1/2), and then to (1, 3). */
#define NORM_INPUTS(x, epsilon)       \
  args.x = F32(SHAPE(1, 1, 2), 1, 5); \
  args.weight = F32(SHAPE(2), 2, 4);  \
  args.bias = F32(SHAPE(2), 2, 1);    \
  args.epsilon = 12
#define ADALN_INPUTS                   \
  NORM_INPUTS(x, epsilon);             \
  args.scale = F32(SHAPE(1, 2), 1, 2); \
  args.shift = F32(SHAPE(1, 2), 10, 20)

static void layernorm(void) {
  DEFAULTS(mie_layernorm, 64, .eps = 1e-5);
  NORM_INPUTS(input, eps);
  args.normalized_shape = ARRAY(int64_t, 2);
  args.normalized_shape_count = 1;
  RUN(mie_layernorm, 3);
  EXPECT(0, F32(SHAPE(1, 1, 2), 1, 3));
  EXPECT(1, F32(SHAPE(1, 1, 1), 3));
  EXPECT(2, F32(SHAPE(1, 1, 1), 0.25));
  release(&out);
}

static void adaln(void) {
  DEFAULTS(mie_adaln, 56, .epsilon = 1e-5);
  ADALN_INPUTS;
  RUN(mie_adaln, 1);
  EXPECT(0, F32(SHAPE(1, 1, 2), 12, 29));
  release(&out);
}

static void adaln_v2(void) {
  DEFAULTS(mie_adaln_v2, 56, .epsilon = 1e-5);
  ADALN_INPUTS;
  RUN(mie_adaln_v2, 3);
  EXPECT(0, F32(SHAPE(1, 1, 2), 12, 29));
  EXPECT(1, F32(SHAPE(1, 1, 1), 3));
  EXPECT(2, F32(SHAPE(1, 1, 1), 0.25));
  release(&out);
}

static void sparse_flash_mla(void) {
  DEFAULTS(mie_sparse_flash_mla, 272, TEXT(kv_format, ""), .softmax_scale = 1, .cmp_ratio = 1, .ori_win_left = -1,
           .ori_win_right = -1, .topk_value_mode = 1, .skip_holes = MIE_UNSET);
  args.q = F32(SHAPE(1, 1, 1, 2), 1, 0);
  args.ori_kv = I8(SHAPE(1, 2, 1, 2), 0, 1, 2, 16);
  args.ori_scale = F32(SHAPE(1, 2, 1, 1), 4, 0.5);
  args.softmax_scale = LN_3;
  args.return_softmax_lse = 1;
  RUN(mie_sparse_flash_mla, 2);
  EXPECT(0, F32(SHAPE(1, 1, 1, 2), 0.75, 7));
  EXPECT(1, F32(SHAPE(1, 1, 1, 1), LN_4));
  release(&out);
}

static void norm_rope_cache(void) {
  DEFAULTS(mie_norm_rope_cache, 128, TEXT(cache_format, ""), TEXT(rotary_mode, "interleave"), .epsilon = 1e-6);
  args.x = F32(SHAPE(1, 1, 2), 254, 20);
  args.cos = F32(SHAPE(1, 2), 0, 0);
  args.sin = F32(SHAPE(1, 2), 1, 1);
  args.slot_mapping = I32(SHAPE(1), 1);
  args.cache = I8(SHAPE(1, 2, 1, 2), 7, 7, 7, 7);
  args.cache_scale = F32(SHAPE(1, 2, 1, 1), 7, 7);
  RUN(mie_norm_rope_cache, 0);
  CHECK(matches(args.cache, 4, I8(SHAPE(1, 2, 1, 2), 7, 7, -10, 127)));
  CHECK(matches(args.cache_scale, 8, F32(SHAPE(1, 2, 1, 1), 7, 2)));
}

static void npu_rms_norm(void) {
  DEFAULTS(mie_npu_rms_norm, 32, .epsilon = 1e-6);
  args.input = F32(SHAPE(1, 2), 1, 7);
  args.gamma = F32(SHAPE(2), 5, 10);
  RUN(mie_npu_rms_norm, 2);
  EXPECT(0, F32(SHAPE(1, 2), 1, 14));
  EXPECT(1, F32(SHAPE(1, 1), 0.2));
  release(&out);
}

static void npu_rotary_mul(void) {
  DEFAULTS(mie_npu_rotary_mul, 48, TEXT(rotary_mode, "half"));
  args.input = F32(SHAPE(4), 1, 2, 3, 4);
  args.r1 = F32(SHAPE(4), 0, 1, 0, 1);
  args.r2 = F32(SHAPE(4), 1, 0, 1, 0);
  RUN(mie_npu_rotary_mul, 1);
  EXPECT(0, F32(SHAPE(4), -3, 2, 1, 4));
  release(&out);
}

/* The gates weigh the two tokens 1/4 and 3/4. */
static void compressor(void) {
  DEFAULTS(mie_compressor, 104, .cmp_ratio = 4, .coff = 1, .cache_mode = 1);
  args.x = F32(SHAPE(1, 2, 2), 4, 0, 8, 0);
  args.ape = F32(SHAPE(2, 1), 0, LN_3);
  args.state_cache = F32(SHAPE(2, 2, 2), 0, 0, 0, 0, 0, 0, 0, 0);
  args.state_block_table = I32(SHAPE(1, 1), 1);
  args.cmp_ratio = 2;
  RUN(mie_compressor, 1);
  EXPECT(0, F32(SHAPE(1, 1, 1), 7));
  CHECK(matches(args.state_cache, 32, F32(SHAPE(2, 2, 2), 0, 0, 0, 0, 4, 0, 8, LN_3)));
  release(&out);
}

static void attention(void) {
  DEFAULTS(mie_attention, 64, .has_scale = 0);
  ATTENTION_INPUTS((1, 1, 3, 2));
  args.attn_mask = F32(SHAPE(3), 0, 0, -INFINITY);
  args.has_scale = 1;
  args.scale = LN_3;
  RUN(mie_attention, 2);
  EXPECT(0, ATTENDED);
  EXPECT(1, F32(SHAPE(1, 1, 1), LN_4));
  release(&out);
}

/* With this gradient of the output, the two keys' scores get gradients of 3/4 and -3/4. */
#define D_OUT F32(SHAPE(1, 1, 1, 2), 1, 0)
#define EXPECT_GRADIENTS(key_shape)                                       \
  EXPECT(0, F32(SHAPE(1, 1, 1, 2), -0.75 * LN_3, 0));                     \
  EXPECT(1, F32(SHAPE key_shape, 0.75 * LN_3, 0, -0.75 * LN_3, 0, 0, 0)); \
  EXPECT(2, F32(SHAPE key_shape, 0.25, 0, 0.75, 0, 0, 0))

static void npu_sparse_flash_attention_grad(void) {
  DEFAULTS(mie_npu_sparse_flash_attention_grad, 168, .scale_value = 1, .sparse_block_size = 1, .sparse_mode = 3,
           .pre_tokens = INT64_MAX, .next_tokens = INT64_MAX, .skip_holes = MIE_UNSET);
  ATTENTION_INPUTS((1, 3, 1, 2));
  args.sparse_indices = I32(SHAPE(1, 1, 1, 3), 1, 0, -1);
  args.d_out = D_OUT;
  args.out = ATTENDED;
  args.softmax_max = F32(SHAPE(1, 1, 1, 1), 0);
  args.softmax_sum = F32(SHAPE(1, 1, 1, 1), 4);
  args.scale_value = LN_3;
  RUN(mie_npu_sparse_flash_attention_grad, 5);
  EXPECT_GRADIENTS((1, 3, 1, 2));
  EXPECT(3, EMPTY);
  release(&out);
}

static void attention_backward(void) {
  DEFAULTS(mie_attention_backward, 96, .has_scale = 0);
  ATTENTION_INPUTS((1, 1, 3, 2));
  args.attn_mask = F32(SHAPE(3), 0, 0, -INFINITY);
  args.d_out = D_OUT;
  args.out = ATTENDED;
  args.statistics = F32(SHAPE(1, 1, 1, 2), 0, 4);
  args.has_scale = 1;
  args.scale = LN_3;
  RUN(mie_attention_backward, 3);
  EXPECT_GRADIENTS((1, 1, 3, 2));
  release(&out);
}

static void npu_block_sparse_attention_backward(void) {
  DEFAULTS(mie_npu_block_sparse_attention_backward, 144, .q_input_layout = MIE_LAYOUT_BNSD,
           .kv_input_layout = MIE_LAYOUT_BNSD, .num_key_value_heads = 1, .scale_value = 1);
  ATTENTION_INPUTS((1, 1, 3, 2));
  args.actual_seq_lengths = (const int64_t[]){1};
  args.actual_seq_lengths_kv = (const int64_t[]){2};
  args.actual_seq_lengths_count = args.actual_seq_lengths_kv_count = 1;
  args.d_out = D_OUT;
  args.attention_out = ATTENDED;
  args.softmax_lse = F32(SHAPE(1, 1, 1, 1), LN_4);
  args.scale_value = LN_3;
  RUN(mie_npu_block_sparse_attention_backward, 3);
  EXPECT_GRADIENTS((1, 1, 3, 2));
  release(&out);
}

/* A query of 0 weighs its one row and its sink alike. */
static void sparse_flash_mla_grad(void) {
  DEFAULTS(mie_sparse_flash_mla_grad, 240, .ori_win_left = -1, .ori_win_right = -1, .skip_holes = MIE_UNSET);
  args.q = F32(SHAPE(1, 1, 1, 1), 0);
  args.softmax_lse = F32(SHAPE(1, 1, 1, 1), LN_4 / 2);
  args.ori_kv = F32(SHAPE(1, 1, 1, 1), 4);
  args.sinks = F32(SHAPE(1), 0);
  args.attn_out = F32(SHAPE(1, 1, 1, 1), 2);
  args.dout = F32(SHAPE(1, 1, 1, 1), 1);
  RUN(mie_sparse_flash_mla_grad, 6);
  EXPECT(0, F32(SHAPE(1, 1, 1, 1), 4));
  EXPECT(1, F32(SHAPE(1, 1, 1, 1), 0.5));
  EXPECT(3, F32(SHAPE(1), -1));
  release(&out);
}

/* The attention weighs two keys 1/4 and 3/4, and the indexer scores both 1. */
#define LOSS_INPUTS                                             \
  args.query = args.query_index = F32(SHAPE(1, 1, 1, 2), 1, 0); \
  args.key = F32(SHAPE(1, 2, 1, 2), 0, 0, 1, 0);                \
  args.key_index = F32(SHAPE(1, 2, 1, 2), 1, 0, 1, 4);          \
  args.weights = F32(SHAPE(1, 1, 1), 1);                        \
  args.scale_value = LN_3
#define EXPECT_LOSS                                     \
  EXPECT(1, F32(SHAPE(1, 2, 1, 2), 0.25, 0, -0.25, 0)); \
  EXPECT(3, F32(SHAPE(1), 0.75 * LN_3 - LN_4 / 2))

static void npu_sparse_lightning_indexer_grad_kl_loss(void) {
  DEFAULTS(mie_npu_sparse_lightning_indexer_grad_kl_loss, 176, .scale_value = 1, .sparse_mode = 3,
           .pre_tokens = INT64_MAX, .next_tokens = INT64_MAX, .skip_holes = MIE_UNSET);
  LOSS_INPUTS;
  args.sparse_indices = I32(SHAPE(1, 1, 1, 2), 1, 0);
  args.softmax_max = F32(SHAPE(1, 1, 1, 1), 0);
  args.softmax_sum = F32(SHAPE(1, 1, 1, 1), 4);
  RUN(mie_npu_sparse_lightning_indexer_grad_kl_loss, 4);
  EXPECT_LOSS;
  release(&out);
}

static void npu_dense_lightning_indexer_grad_kl_loss(void) {
  DEFAULTS(mie_npu_dense_lightning_indexer_grad_kl_loss, 168, .scale_value = 1, .sparse_mode = 3,
           .pre_tokens = INT64_MAX, .next_tokens = INT64_MAX);
  LOSS_INPUTS;
  RUN(mie_npu_dense_lightning_indexer_grad_kl_loss, 4);
  EXPECT_LOSS;
  release(&out);
}

/* The nibbles stand for (1/2, 1, -2, 6), and the scales for 2 and 1/2. */
static void linear(void) {
  DEFAULTS(mie_linear, 48, .transposed = 0);
  args.x = F32(SHAPE(1, 2), 4, 1);
  args.weight = I8(SHAPE(2, 1), 0x21, 0x7c);
  args.scale = TENSOR(MIE_UINT, 8, ARRAY(uint8_t, 128, 126), SHAPE(2, 1));
  args.bias = F32(SHAPE(2), 10, 20);
  RUN(mie_linear, 1);
  EXPECT(0, F32(SHAPE(1, 2), 16, 19));
  release(&out);
}

/* The second expert has a gate of 1, and an up value of 4 that the limit makes 3. So h is 3 silu(1). */
#define EXPERTS_INPUTS(call)                        \
  call.x = F32(SHAPE(1, 1), 2);                     \
  call.topk_ids = I32(SHAPE(1, 2), -1, 1);          \
  call.topk_weights = F32(SHAPE(1, 2), 9, 0.5);     \
  call.gate_up = F32(SHAPE(2, 2, 1), 9, 9, 0.5, 2); \
  call.down = I8(SHAPE(2, 1, 1), 9, 2);             \
  call.down_scale = F32(SHAPE(1), 4);               \
  call.down_bias = F32(SHAPE(2, 1), 9, 2);          \
  call.has_limit = 1;                               \
  call.limit = 3

static void experts(void) {
  DEFAULTS(mie_experts, 104, TEXT(activation, "silu"));
  EXPERTS_INPUTS(args);
  RUN(mie_experts, 1);
  EXPECT(0, F32(SHAPE(1, 1), 12 * SILU_1 + 1));
  release(&out);
}

static void experts_backward(void) {
  DEFAULTS(mie_experts_backward, 24, .grad = NULL);
  mie_experts_args forward;
  INIT_AS_RELEASED(mie_experts, forward, 104);
  EXPERTS_INPUTS(forward);
  args.forward = &forward;
  args.grad = F32(SHAPE(1, 1), 1);
  RUN(mie_experts_backward, 2);
  EXPECT(0, F32(SHAPE(1, 1), 6 * SILU_SLOPE_1));
  EXPECT(1, F32(SHAPE(1, 2), 0, 24 * SILU_1 + 2));
  release(&out);
}

/* The streams' root mean square is 2, so the first row's logit is ln 3, and those of comb make it doubly stochastic. */
static void hyper_connection(void) {
  DEFAULTS(mie_hyper_connection, 64, .iterations = 20, .epsilon = 1e-6, .norm_epsilon = 1e-6);
  args.streams = F32(SHAPE(1, 2, 1), 2, -2);
  args.weight = F32(SHAPE(8, 2), 1, 0, 0, 0, 0, 0, 0, 1, 1, 0, 0, 0, 0, 0, 1, 0);
  args.scale = F32(SHAPE(3), LN_3, LN_3, LN_4);
  args.bias = F32(SHAPE(8), 0, 0, 0, 0, 0, 0, 0, 0);
  args.epsilon = args.norm_epsilon = 0;
  RUN(mie_hyper_connection, 3);
  EXPECT(0, F32(SHAPE(1, 1), 0.5));
  EXPECT(1, F32(SHAPE(1, 2), 1, 0.5));
  EXPECT(2, F32(SHAPE(1, 2, 2), 0.8, 0.2, 0.2, 0.8));
  release(&out);
}

/* A tensor of one element, repeated by strides of 0. */
static const mie_tensor* repeated(mie_tensor* room, const mie_tensor* one, int32_t ndim, const int64_t* shape) {
  static const int64_t strides[MIE_MAX_RANK];
  *room = *one;
  room->ndim = ndim;
  room->shape = shape;
  room->strides = strides;
  return room;
}
#define REPEATED(one, ...) \
  repeated(&(mie_tensor){0}, one, sizeof (int64_t[]){__VA_ARGS__} / sizeof(int64_t), (int64_t[]){__VA_ARGS__})
#define ALL(value, ...) REPEATED(F32(SHAPE(1), value), __VA_ARGS__)

/* Each norm gives its beta, so the two products are 127 * 2 * 4 and 254 * 3 / 2. RoPE makes a quarter turn. */
static void npu_mla_process(void) {
  DEFAULTS(mie_npu_mla_process, 216, TEXT(cache_mode_opt, "krope_ctkv"), TEXT(quant_mode_opt, "per_token_quant_symm"));
  float latent[512], rope[64];
  mie_tensor caches[] = {*TENSOR(MIE_FLOAT, 32, latent, SHAPE(1, 1, 1, 512)),
                         *TENSOR(MIE_FLOAT, 32, rope, SHAPE(1, 1, 1, 64))};
  args.input = ALL(1, 1, 1);
  args.gamma0 = args.gamma1 = ALL(0, 1);
  args.beta0 = ALL(127, 1);
  args.wdqkv = REPEATED(I8(SHAPE(1), 2), 577, 1);
  args.descale0 = ALL(4, 577);
  args.beta1 = ALL(254, 1);
  args.wuq = REPEATED(I8(SHAPE(1), 3), 65, 1);
  args.descale1 = ALL(0.5, 65);
  args.gamma2 = ALL(7, 512);
  args.cos = ALL(0, 1, 64);
  args.sin = ALL(1, 1, 64);
  args.wuk = ALL(2, 1, 1, 512);
  args.kv_cache = &caches[0];
  args.kv_cache_rope = &caches[1];
  args.slotmapping = I32(SHAPE(1), 0);
  RUN(mie_npu_mla_process, 2);
  const float *q_nope = out.tensors[0].data, *q_rope = out.tensors[1].data;
  CHECK(q_nope[511] == 762 && q_rope[0] == -381 && q_rope[63] == 381);
  CHECK(fabsf(latent[511] - 7) < 1e-5f && rope[0] == -1016 && rope[63] == 1016);
  release(&out);
}

/* The three largest weigh 4/8, 3/8 and 1/8, and the last of those is within 1 - p. */
static void apply_top_k_top_p_custom(void) {
  DEFAULTS(mie_apply_top_k_top_p_custom, 40, .logits = NULL);
  mie_tensor filtered = *F32(SHAPE(1, 4), 9, 9, 9, 9);
  args.logits = F32(SHAPE(1, 4), LN_3, -0.1, LN_4, 0);
  args.p = F32(SHAPE(1), 0.85);
  args.k = I32(SHAPE(1), 3);
  args.out = &filtered;
  RUN(mie_apply_top_k_top_p_custom, 0);
  CHECK(matches(&filtered, 4 * sizeof(float), F32(SHAPE(1, 4), LN_3, -INFINITY, LN_4, -INFINITY)));
}

int main(void) {
  shared_structs();
  npu_lightning_indexer();
  lightning_indexer();
  lightning_indexer_grad();
  npu_sparse_flash_attention();
  la();
  la_preprocess();
  rainfusionattention();
  block_sparse_attention();
  ada_block_sparse_attention();
  sparse_block_estimate();
  sliding_window_attention();
  sparse_window_attention();
  hstu_attention();
  hstu_attention_backward();
  layernorm();
  adaln();
  adaln_v2();
  sparse_flash_mla();
  norm_rope_cache();
  npu_rms_norm();
  npu_rotary_mul();
  compressor();
  attention();
  attention_backward();
  npu_sparse_flash_attention_grad();
  sparse_flash_mla_grad();
  npu_block_sparse_attention_backward();
  npu_sparse_lightning_indexer_grad_kl_loss();
  npu_dense_lightning_indexer_grad_kl_loss();
  linear();
  experts();
  experts_backward();
  hyper_connection();
  npu_mla_process();
  apply_top_k_top_p_custom();
  printf("%zu operators gave their known answers on %s\n", operators_run, mie_cpu_isa());
  return 0;
}
