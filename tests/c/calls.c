/* The calling conventions: queries, tensor views, structs of other sizes, and errors that leave outputs alone. */

#include "support.h"

/* The keys score 3, 4 and 2, and the table presents them as 2, 3 and 4. */
static const mie_tensor* const query = F32(SHAPE(1, 1, 2, 2), 1, 0, 0, 1);
static const mie_tensor* const key = F32(SHAPE(3, 1, 1, 2), 1, 1, 4, -1, -1, 1);
static const mie_tensor* const weights = F32(SHAPE(1, 1, 2), 1, 2);
static const mie_tensor* const table = I32(SHAPE(1, 3), 2, 0, 1);
static const mie_tensor* const length = I32(SHAPE(1), 3);

enum { UNTOUCHED = 77 };
static int32_t picks[2];
static const mie_tensor* const output = TENSOR(MIE_INT, 32, picks, SHAPE(1, 1, 1, 2));

typedef mie_npu_lightning_indexer_args indexer_args;

static indexer_args valid(void) {
  indexer_args args;
  OK(mie_npu_lightning_indexer_init(&args, sizeof args));
  args.query = query;
  args.key = key;
  args.weights = weights;
  args.block_table = table;
  args.actual_seq_lengths_key = length;
  args.selected_count = 2;
  return args;
}

/* Checks the answer after a success, and that nothing was written after a failure. */
static mie_status run(const mie_context* context, const indexer_args* args) {
  picks[0] = picks[1] = UNTOUCHED;
  const mie_status status = mie_npu_lightning_indexer(context, args, output, 1);
  CHECK(status == MIE_OK ? picks[0] == 2 && picks[1] == 1 : picks[0] == UNTOUCHED && picks[1] == UNTOUCHED);
  return status;
}

/* Changes one field of a valid call. */
#define WITH(field, value) (args = valid(), args.field = (value), run(NULL, &args))
#define INVALID(call, words) REFUSED(call, MIE_INVALID_ARGUMENT, words)

static void queries(void) {
  const char* detail = NULL;
  int64_t layout = -1;
  CHECK(!strcmp(mie_last_error(), ""));
  CHECK(!strcmp(mie_version(), PACKAGE_VERSION) && mie_abi_version() == MIE_ABI_VERSION);
  CHECK(mie_operator_name(0) && !mie_operator_name(SIZE_MAX));
  for (size_t at = 0; mie_operator_name(at); at++) {
    OK(mie_operator_support(mie_operator_name(at), MIE_DEVICE_CPU, &detail));
    CHECK(*detail && !strcmp(detail, mie_cpu_isa()));
  }
  OK(mie_backend_support(MIE_DEVICE_CPU, NULL));
  INVALID(mie_operator_support("matmul", MIE_DEVICE_CPU, NULL), "matmul");
  OK(mie_layout_from_name("op", "layout", "TND", &layout));
  CHECK(layout == MIE_LAYOUT_TND);
  OK(mie_layout_from_name("op", "layout", "pa_bsnd", &layout));
  CHECK(layout == MIE_LAYOUT_PA_BSND);
  INVALID(mie_layout_from_name("op", "layout", "NTD", &layout), "NTD");
}

static void views(void) {
  indexer_args args;
  OK(WITH(block_table, TENSOR(MIE_INT, 64, ARRAY(int64_t, 2, 0, 1), SHAPE(1, 3))));

  /* The keys from last to first, each followed by an element that is not theirs. */
  mie_tensor reversed = *F32(SHAPE(3, 1, 1, 2), -1, 1, 99, 4, -1, 99, 1, 1);
  reversed.strides = ARRAY(int64_t, -3, 0, 0, 1);
  reversed.byte_offset = 6 * sizeof(float);
  OK(WITH(key, &reversed));

  args = valid();
  args.query = TENSOR(MIE_BFLOAT, 16, ARRAY(uint16_t, 0x3f80, 0, 0, 0x3f80), SHAPE(1, 1, 2, 2));
  args.key = TENSOR(MIE_BFLOAT, 16, ARRAY(uint16_t, 0x3f80, 0x3f80, 0x4080, 0xbf80, 0xbf80, 0x3f80), SHAPE(3, 1, 1, 2));
  OK(run(NULL, &args));
}

static void describing_needs_no_data(void) {
  mie_tensor shapes[] = {*query, *key, *weights, *table, *length};
  for (size_t at = 0; at < COUNT(shapes); at++) {
    shapes[at].data = NULL;
    shapes[at].device.device_type = MIE_DEVICE_META;
  }
  indexer_args args = valid();
  args.query = &shapes[0];
  args.key = &shapes[1];
  args.weights = &shapes[2];
  args.block_table = &shapes[3];
  args.actual_seq_lengths_key = &shapes[4];
  mie_output_spec spec;
  OK(mie_npu_lightning_indexer_outputs(&args, &spec, 1));
  CHECK(spec.dtype.code == MIE_INT && spec.dtype.bits == 32 && spec.ndim == 4);
  CHECK(!memcmp(spec.shape, output->shape, 4 * sizeof(int64_t)));
  INVALID(run(NULL, &args), "meta");
}

static void bad_arguments(void) {
  indexer_args args;
  INVALID(WITH(block_table, I32(SHAPE(1, 3), 2, 40, 1)), "npu_lightning_indexer: block_table[0][1] is 40");
  INVALID(WITH(actual_seq_lengths_key, I32(SHAPE(1), 4)), "actual_seq_lengths_key[0] is 4");
  INVALID(WITH(query, NULL), "query is null");
  INVALID(WITH(query, F32(SHAPE(2, 2), 1, 0, 0, 1)), "query");
  INVALID(WITH(weights, I32(SHAPE(1, 1, 2), 1, 2)), "weights");
  INVALID(WITH(weights, TENSOR(MIE_FLOAT, 32, NULL, SHAPE(1, 1, 2))), "weights");
  INVALID(WITH(layout_key, 9), "layout_key is 9");
  INVALID(WITH(sparse_mode, 1), "sparse_mode is 1");
  INVALID(WITH(selected_count, 3), "indices");
  INVALID(WITH(weights, TENSOR(MIE_FLOAT, 32, picks, SHAPE(1, 1, 2))), "overlaps weights");
  INVALID(run(NULL, NULL), "args is null");

  args = valid();
  INVALID(run(&(mie_context){.struct_size = sizeof(mie_context), .threads = -1}, &args), "-1 threads");
  INVALID(run(&(mie_context){.struct_size = sizeof(mie_context), .precision = 2}, &args), "precision 2");
  INVALID(mie_npu_lightning_indexer(NULL, &args, NULL, 1), "outputs is null");
  INVALID(mie_npu_lightning_indexer(NULL, &args, output, 0), "count is 0");
  OK(run(NULL, &args));
}

static void holes(void) {
  float out[2];
  const mie_tensor all[] = {*TENSOR(MIE_FLOAT, 32, out, SHAPE(1, 1, 1, 2)), *F32(SHAPE(0), 0), *F32(SHAPE(0), 0)};
  mie_npu_sparse_flash_attention_args args;
  OK(mie_npu_sparse_flash_attention_init(&args, sizeof args));
  args.query = F32(SHAPE(1, 1, 1, 2), 0, 0);
  args.key = args.value = F32(SHAPE(1, 2, 1, 2), 2, 4, 6, 8);
  args.sparse_indices = I32(SHAPE(1, 1, 1, 3), 0, -1, 1);
  CHECK(args.skip_holes == MIE_UNSET);
  for (; args.skip_holes < 2; args.skip_holes++) {
    OK(mie_npu_sparse_flash_attention(NULL, &args, all, 3));
    CHECK(out[0] == (args.skip_holes ? 4 : 2) && !mie_last_warning());
  }
  INVALID(mie_npu_sparse_flash_attention(NULL, &args, all, 3), "skip_holes is 2");

  /* The first release's struct ends before skip_holes. */
  args.struct_size = offsetof(mie_npu_sparse_flash_attention_args, skip_holes);
  OK(mie_npu_sparse_flash_attention(NULL, &args, all, 3));
  CHECK(out[0] == 4);
}

/* Rows with a last stride of 2 are copied, which is worth a warning only if there are many. */
static void warnings(void) {
  enum { KEYS = 1 << 17 };
  float* const rows = calloc(KEYS, 4 * sizeof(float));
  mie_tensor strided = *TENSOR(MIE_FLOAT, 32, rows, SHAPE(KEYS, 1, 1, 2));
  CHECK(rows);
  for (size_t at = 0; at < 6; at++) rows[2 * at] = ((const float*)key->data)[at];
  strided.strides = ARRAY(int64_t, 4, 0, 0, 2);

  indexer_args args;
  OK(WITH(key, &strided));
  CHECK(mie_last_warning() && strstr(mie_last_warning(), "npu_lightning_indexer: key has a last stride of 2"));
  INVALID(WITH(sparse_mode, 1), "sparse_mode is 1");
  CHECK(!mie_last_warning());
  strided.shape = key->shape;
  OK(WITH(key, &strided));
  CHECK(!mie_last_warning());
  free(rows);
}

/* As from an older header. The blocks have no bytes to spare, so Valgrind sees any access past them. */
static void short_structs_get_defaults(void) {
  const size_t size = offsetof(indexer_args, sparse_mode);
  indexer_args full = valid();
  full.struct_size = size;
  full.sparse_mode = 1;
  OK(run(NULL, &full));
  OK(mie_npu_lightning_indexer_init(&full, size));
  CHECK(full.struct_size == size && full.selected_count == 2048 && full.sparse_mode == 1);

  void *args = malloc(size), *context = malloc(sizeof(size_t));
  CHECK(args && context);
  OK(mie_npu_lightning_indexer_init(args, size));
  OK(mie_context_init(context, sizeof(size_t)));
  full = valid();
  full.struct_size = size;
  OK(run(context, memcpy(args, &full, size)));
  free(args);
  free(context);
}

/* As from a newer header, whose added fields would otherwise be ignored. */
static void long_structs_are_refused(void) {
  struct {
    indexer_args args;
    int64_t added;
  } longer = {valid(), 1};
  struct {
    mie_context context;
    int64_t added;
  } wider = {{.struct_size = sizeof wider}, 1};
  INVALID(run(&wider.context, &longer.args), "context has struct_size");
  INVALID(mie_npu_lightning_indexer_init(&longer.args, sizeof longer), "knows only");
  CHECK(longer.args.query == query);
  longer.args.struct_size = sizeof longer;
  INVALID(run(NULL, &longer.args), "knows only");

  indexer_args args;
  INVALID(WITH(struct_size, 0), "call its init function");
  INVALID(WITH(struct_size, sizeof args - 4), "multiple of 8");
}

int main(void) {
  queries();
  views();
  describing_needs_no_data();
  bad_arguments();
  holes();
  warnings();
  short_structs_get_defaults();
  long_structs_are_refused();
  return 0;
}
