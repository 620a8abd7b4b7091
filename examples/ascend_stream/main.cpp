// One DeepSeek-V3.2 decode step on the program's own Ascend stream: the indexer, then attention over its picks.
// The same function runs on the CPU, and the two results are compared.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <functional>
#include <mie_ops.hpp>
#include <numeric>
#include <random>

#include "device.h"

namespace {

constexpr int32_t kDevice = 0;
constexpr int64_t kPages = 24, kPageSize = 128, kContext = 3000, kPicks = 2048, kHeads = 16;

// Puts a host tensor where the step is to run.
using Place = std::function<mie::Tensor(mie::Tensor)>;

size_t bytes(const mie::Tensor& tensor) { return tensor.size() * tensor.dtype().bits / 8; }
void* address(const mie::Tensor& tensor) { return static_cast<const mie_tensor*>(tensor)->data; }

float from_bf16(uint16_t half) {
  const uint32_t bits = uint32_t{half} << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// Eighths from -1 to 1, which bf16 holds exactly.
mie::Tensor random_bf16(std::mt19937& random, mie::Sizes shape) {
  mie::Tensor tensor = mie::Tensor::zeros(mie::dtype::bf16, std::move(shape));
  std::generate_n(tensor.data<uint16_t>(), tensor.size(), [&] {
    const float value = static_cast<float>(random() % 17) / 8 - 1;
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    return static_cast<uint16_t>(bits >> 16);
  });
  return tensor;
}

mie::Tensor counting_from(int32_t first, mie::Sizes shape) {
  mie::Tensor tensor = mie::Tensor::zeros(mie::dtype::i32, std::move(shape));
  std::iota(tensor.data<int32_t>(), tensor.data<int32_t>() + tensor.size(), first);
  return tensor;
}

template <class Operator>
typename Operator::Outputs run(const Operator& op, const mie::Context& context, const Place& place) {
  typename Operator::Outputs outputs = op.allocate();
  for (mie::Tensor& output : outputs) output = place(std::move(output));
  op.run(context, outputs);
  return outputs;
}

// On Ascend this only queues work. The picks go from one kernel to the next without visiting the host.
mie::Tensor decode_step(const mie::Context& context, const Place& place) {
  std::mt19937 random(1);
  const auto activations = [&](mie::Sizes shape) { return place(random_bf16(random, std::move(shape))); };
  const mie::Tensor table = place(counting_from(0, {1, kPages})), lengths = place(counting_from(kContext, {1}));

  const mie::Tensor index_query = activations({1, 1, 64, 128}), weights = activations({1, 1, 64});
  const mie::Tensor index_keys = activations({kPages, kPageSize, 1, 128});
  mie::NpuLightningIndexer indexer;
  indexer.query = index_query;
  indexer.key = index_keys;
  indexer.weights = weights;
  indexer.actual_seq_lengths_key = lengths;
  indexer.block_table = table;
  indexer.selected_count = kPicks;
  const auto picks = run(indexer, context, place);

  const mie::Tensor query = activations({1, 1, kHeads, 512}), query_rope = activations({1, 1, kHeads, 64});
  const mie::Tensor cache = activations({kPages, kPageSize, 1, 512}), rope = activations({kPages, kPageSize, 1, 64});
  mie::NpuSparseFlashAttention attention;
  attention.query = query;
  attention.key = attention.value = cache;
  attention.query_rope = query_rope;
  attention.key_rope = rope;
  attention.sparse_indices = picks[0];
  attention.skip_holes = 0;  // The indexer's lists need no ordering.
  attention.actual_seq_lengths_kv = lengths;
  attention.block_table = table;
  attention.layout_kv = MIE_LAYOUT_PA_BSND;
  attention.scale_value = 1 / std::sqrt(192.0);
  return std::move(run(attention, context, place)[0]);
}

mie::Tensor decode_on_ascend() {
  Device device(kDevice);
  const char* kernel = nullptr;
  for (const char* name : {"npu_lightning_indexer", "npu_sparse_flash_attention"}) {
    mie::check(mie_operator_support(name, MIE_DEVICE_ASCEND, &kernel));
    std::printf("%s: %s\n", name, kernel);
  }

  mie::Context context;
  context.stream = device.stream();
  context.allocate_data = &device;
  context.allocate = [](void* device, size_t size) noexcept -> void* {
    try {
      return static_cast<Device*>(device)->allocate(size);
    } catch (...) {
      return nullptr;  // The call then reports MIE_OUT_OF_MEMORY.
    }
  };
  const mie::Tensor out = decode_step(context, [&](mie::Tensor host) {
    void* memory = bytes(host) ? device.allocate(bytes(host)) : nullptr;
    if (memory) device.upload(memory, address(host), bytes(host));
    return mie::Tensor::view(memory, host.dtype(), host.shape(), {}, {MIE_DEVICE_ASCEND, kDevice});
  });

  device.synchronize();
  mie::Tensor result = mie::Tensor::zeros(out.dtype(), out.shape());
  device.download(address(result), address(out), bytes(out));
  return result;
}

}  // namespace

int main() try {
  const mie::Tensor actual = decode_on_ascend();
  const mie::Tensor expected = decode_step(mie::Context(), [](mie::Tensor host) { return host; });

  float largest = 0, worst = 0;
  for (size_t at = 0; at < expected.size(); ++at) {
    const float wanted = from_bf16(expected.data<uint16_t>()[at]);
    const float error = std::abs(from_bf16(actual.data<uint16_t>()[at]) - wanted);
    largest = std::max(largest, std::abs(wanted));
    worst = std::isnan(error) ? INFINITY : std::max(worst, error);
  }
  const bool agrees = worst < largest / 64;
  std::printf("Ascend %s the CPU: the largest difference is %g, in values up to %g\n",
              agrees ? "agrees with" : "DIFFERS from", worst, largest);
  return agrees ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
