/* Checks and small tensors for the C tests. It is compiled against the baseline's header as well as the current one. */

#ifndef MIE_TESTS_SUPPORT_H
#define MIE_TESTS_SUPPORT_H

#include <mie_ops.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline void check_at(int holds, const char* text, const char* file, int line) {
  if (holds) return;
  fprintf(stderr, "%s:%d: failed: %s\nlast error: %s\n", file, line, text, mie_last_error());
  exit(1);
}

#define CHECK(condition) check_at((condition) != 0, #condition, __FILE__, __LINE__)
#define OK(call) check_at((call) == MIE_OK, #call, __FILE__, __LINE__)
#define REFUSED(call, status, words) \
  check_at((call) == (status) && strstr(mie_last_error(), words), #call " says " words, __FILE__, __LINE__)

#ifndef __cplusplus

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define ARRAY(type, ...) ((type[]){__VA_ARGS__})
#define SHAPE(...) .ndim = (int32_t)COUNT(ARRAY(int64_t, __VA_ARGS__)), .shape = ARRAY(int64_t, __VA_ARGS__)

/* A pointer to a row-major host tensor that lasts until the end of the block: F32(SHAPE(1, 2), 0.5, 3). */
#define TENSOR(code, bits, values, ...) \
  (&(mie_tensor){.data = (values), .device = {MIE_DEVICE_CPU, 0}, .dtype = {code, bits, 1}, __VA_ARGS__})
#define F32(shape, ...) TENSOR(MIE_FLOAT, 32, ARRAY(float, __VA_ARGS__), shape)
#define I32(shape, ...) TENSOR(MIE_INT, 32, ARRAY(int32_t, __VA_ARGS__), shape)
#define I8(shape, ...) TENSOR(MIE_INT, 8, ARRAY(int8_t, __VA_ARGS__), shape)

#define MAX_OUTPUTS 6

/* Outputs of exactly the described size, left uninitialised so that Valgrind sees any element that is not written. */
typedef struct {
  size_t count;
  mie_output_spec specs[MAX_OUTPUTS];
  mie_tensor tensors[MAX_OUTPUTS];
  size_t bytes[MAX_OUTPUTS];
} outputs;

static inline void allocate(outputs* out) {
  for (size_t at = 0; at < out->count; at++) {
    const mie_output_spec* spec = &out->specs[at];
    size_t bytes = spec->dtype.bits / 8;
    for (int32_t axis = 0; axis < spec->ndim; axis++) bytes *= (size_t)spec->shape[axis];
    void* data = bytes ? malloc(bytes) : NULL;
    CHECK(data || !bytes);
    out->tensors[at] = (mie_tensor){data, {MIE_DEVICE_CPU, 0}, spec->ndim, spec->dtype, spec->shape, NULL, 0};
    out->bytes[at] = bytes;
  }
}

static inline void release(outputs* out) {
  for (size_t at = 0; at < out->count; at++) free(out->tensors[at].data);
}

/* Declares `out`, and gives it the `n` outputs of operator `op`. */
#define OUTPUTS(out, op, args, n)          \
  outputs out = {.count = n};              \
  OK(op##_outputs(&(args), out.specs, n)); \
  allocate(&out)

#endif
#endif
