/* What cbindgen would make of src/lib.rs. */
/* clang-format off */
#include <mie_ops.h>

typedef struct mie_store_rows_args {
  size_t struct_size;
  const struct mie_tensor *rows;
  struct mie_tensor *cache;
  const struct mie_tensor *slots;
  struct mie_tensor *mirror;
  const char *order;
  int64_t negate;
} mie_store_rows_args;

#ifdef __cplusplus
extern "C" {
#endif
mie_status mie_store_rows_init(mie_store_rows_args *args, size_t size);
mie_status mie_store_rows_outputs(const mie_store_rows_args *args, mie_output_spec *specs, size_t count);
mie_status mie_store_rows(const mie_context *context, const mie_store_rows_args *args, const mie_tensor *outputs,
                          size_t count);
#ifdef __cplusplus
}
#endif
