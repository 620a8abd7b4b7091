/* Whoever runs the work, the bits are those of one thread: the library's pool, a lent one, and a forked child. */

#define _POSIX_C_SOURCE 200809L

#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support.h"

/* Large enough to deserve THREADS threads. */
enum { HEADS = 16, SIZE = 32, KEYS = 8192, TOP_K = 64, THREADS = 3 };

static mie_lightning_indexer_args args;
static const outputs* expected;

static void fill(float* values, size_t count, uint32_t seed) {
  for (size_t at = 0; at < count; at++) {
    seed = seed * 1664525u + 1013904223u;
    values[at] = (float)(seed >> 8) / 0x800000 - 1;
  }
}

static void expect_same_bits(int64_t threads, mie_parallel_for parallel_for, void* data) {
  mie_context context;
  OK(mie_context_init(&context, sizeof context));
  context.threads = threads;
  context.parallel_for = parallel_for;
  context.parallel_for_data = data;
  OUTPUTS(out, mie_lightning_indexer, args, 2);
  OK(mie_lightning_indexer(&context, &args, out.tensors, 2));
  for (size_t at = 0; at < 2; at++) CHECK(!memcmp(out.tensors[at].data, expected->tensors[at].data, out.bytes[at]));
  release(&out);
}

/* Both callbacks leave the largest count that they were given in `user_data`. */
static void note(void* user_data, size_t count) {
  CHECK(count <= THREADS);
  if (count > *(size_t*)user_data) *(size_t*)user_data = count;
}

static void one_by_one_backwards(void* user_data, size_t count, mie_task task, void* state) {
  note(user_data, count);
  while (count--) task(state, count);
}

typedef struct {
  mie_task task;
  void* state;
  size_t index;
  pthread_t thread;
} share;

static void* run_share(void* pointer) {
  const share* own = pointer;
  own->task(own->state, own->index);
  return NULL;
}

static void a_thread_each(void* user_data, size_t count, mie_task task, void* state) {
  share shares[THREADS];
  note(user_data, count);
  for (size_t at = 0; at < count; at++) {
    shares[at] = (share){.task = task, .state = state, .index = at};
    CHECK(!pthread_create(&shares[at].thread, NULL, run_share, &shares[at]));
  }
  for (size_t at = 0; at < count; at++) CHECK(!pthread_join(shares[at].thread, NULL));
}

static long threads_in_process(void) {
  char line[256];
  long count = 0;
  FILE* status = fopen("/proc/self/status", "r");
  CHECK(status);
  while (fgets(line, sizeof line, status) && sscanf(line, "Threads: %ld", &count) != 1) continue;
  fclose(status);
  return count;
}

static void a_lent_pool_is_the_only_one(void) {
  size_t most = 0;
  expect_same_bits(1, one_by_one_backwards, &most);
  CHECK(most == 0);
  expect_same_bits(THREADS, one_by_one_backwards, &most);
  CHECK(most == THREADS && threads_in_process() == 1);
  most = 0;
  expect_same_bits(THREADS, a_thread_each, &most);
  CHECK(most == THREADS);
}

static void* call_and_fail(void* unused) {
  CHECK(!strcmp(mie_last_error(), ""));
  expect_same_bits(THREADS, NULL, NULL);
  REFUSED(mie_la_init(NULL, 8), MIE_INVALID_ARGUMENT, "la: args is null");
  return unused;
}

static void callers_share_the_pool_but_not_errors(void) {
  pthread_t callers[4];
  REFUSED(mie_context_init(NULL, 8), MIE_INVALID_ARGUMENT, "context is null");
  for (size_t at = 0; at < COUNT(callers); at++) CHECK(!pthread_create(&callers[at], NULL, call_and_fail, NULL));
  for (size_t at = 0; at < COUNT(callers); at++) CHECK(!pthread_join(callers[at], NULL));
  CHECK(strstr(mie_last_error(), "context is null"));
}

/* A child inherits the pool without its threads. */
static void descendants_work(int generations) {
  expect_same_bits(THREADS, NULL, NULL);
  CHECK(threads_in_process() > 1);
  if (generations == 0) return;
  const pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) {
    alarm(120);
    descendants_work(generations - 1);
    /* Not exit, where Valgrind would count the storage of the threads that fork left behind as leaks. */
    CHECK(execlp("true", "true", (char*)NULL) != -1);
  }
  int status = -1;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  expect_same_bits(THREADS, NULL, NULL);
}

int main(void) {
  static float query[HEADS * SIZE], key[KEYS * SIZE], weights[HEADS];
  fill(query, COUNT(query), 1);
  fill(key, COUNT(key), 2);
  fill(weights, COUNT(weights), 3);
  OK(mie_lightning_indexer_init(&args, sizeof args));
  args.query = TENSOR(MIE_FLOAT, 32, query, SHAPE(1, 1, HEADS, SIZE));
  args.key = TENSOR(MIE_FLOAT, 32, key, SHAPE(1, KEYS, 1, SIZE));
  args.weights = TENSOR(MIE_FLOAT, 32, weights, SHAPE(1, 1, HEADS));
  args.sparse_count = TOP_K;

  OUTPUTS(alone, mie_lightning_indexer, args, 2);
  OK(mie_lightning_indexer(&(mie_context){.struct_size = sizeof(mie_context), .threads = 1}, &args, alone.tensors, 2));
  expected = &alone;

  a_lent_pool_is_the_only_one();
  callers_share_the_pool_but_not_errors();
  descendants_work(2);
  release(&alone);
  return 0;
}
