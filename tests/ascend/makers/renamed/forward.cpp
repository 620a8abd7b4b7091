// A package that exports CANN's entry points, and hands each call to a copy that a wheel holds under another name.
#include <dlfcn.h>

#include <cstring>

#include "../wrappers.h"
#include "base/descriptors.h"
#include "base/packages.h"

using Tensor = const aclTensor*;
using Ints = const aclIntArray*;
using Text = const char*;

extern "C" {
aclOpExecutor* NnopbaseGetExecutor(void*, Text, char*, uint32_t, char*, uint32_t, char*, uint32_t);
aclnnStatus NnopbaseAddInput(aclOpExecutor*, Tensor, uint32_t);
aclnnStatus NnopbaseAddIntArrayInput(aclOpExecutor*, Ints, uint32_t);
aclnnStatus NnopbaseAddOutput(aclOpExecutor*, Tensor, uint32_t);
aclnnStatus NnopbaseAddAttrWithDtype(aclOpExecutor*, const void*, size_t, size_t, int32_t);
aclnnStatus NnopbaseRunForWorkspace(aclOpExecutor*, uint64_t*);
aclnnStatus NnopbaseRunWithWorkspace(aclOpExecutor*, aclrtStream, void*, uint64_t);
}

namespace {

constexpr Tensor kAbsent = nullptr;
constexpr int64_t kZero = 0, kOne = 1;
const aclTensor kNoFloats{.shape = {0}, .strides = {1}, .dtype = ACL_FLOAT};
const aclTensor kNoInts{.shape = {0}, .strides = {1}, .dtype = ACL_INT32};

/// Makes the first call of a wrapper in one of the packages on the path.
template <class... Arguments>
aclnnStatus forward(const std::string& name, Arguments... arguments) {
  for (const std::string& package : standin::package_folders()) {
    void* library = dlopen((package + "/op_api/lib/libcust_opapi.so").c_str(), RTLD_NOW);
    if (void* found = dlsym(library, (name + "GetWorkspaceSize").c_str())) {
      return reinterpret_cast<aclnnStatus (*)(Arguments...)>(found)(arguments...);
    }
  }
  return ACLNN_ERR_INNER_FIND_KERNEL_ERROR;
}

/// For a metadata call, whose wrapper has all of its checks. They run, and then nothing more.
template <class... Arguments>
aclnnStatus check(Text name, uint64_t* size, aclOpExecutor** executor, Arguments... arguments) {
  try {
    return forward(name, arguments..., size, executor);
  } catch (const makers::ChecksPassed&) {
    *size = 0;
    *executor = NnopbaseGetExecutor(nullptr, "Metadata", nullptr, 0, nullptr, 0, nullptr, 0);
    return ACL_SUCCESS;
  }
}

/// Takes the place of a hand-written wrapper, which needs more of CANN than is modelled. Only the tiling then runs.
class Node {
 public:
  Node(Text type, uint32_t inputs, uint32_t outputs, uint32_t attributes)
      : executor_(NnopbaseGetExecutor(nullptr, type, nullptr, inputs, nullptr, outputs, nullptr, attributes)) {}

  Node& inputs(auto... all) { return (input(all), ...), *this; }
  Node& outputs(auto... all) { return (NnopbaseAddOutput(executor_, all, outputs_++), ...), *this; }
  Node& attributes(auto... all) { return (attribute(all), ...), *this; }

  aclnnStatus tile(uint64_t* size, aclOpExecutor** executor) {
    return NnopbaseRunForWorkspace(*executor = executor_, size);
  }

 private:
  void input(Tensor tensor) { NnopbaseAddInput(executor_, tensor, inputs_++); }
  void input(Ints list) { NnopbaseAddIntArrayInput(executor_, list, inputs_++); }

  void add(const void* bytes, size_t size) { NnopbaseAddAttrWithDtype(executor_, bytes, size, attributes_++, 0); }
  void attribute(auto number) { add(&number, sizeof number); }
  void attribute(Text text) { add(text, std::strlen(text) + 1); }

  /// A `gert::ContinuousVector`: its capacity, its size, five reserved words and the values.
  void attribute(Ints list) {
    std::vector<int64_t> words{std::ssize(list->values), std::ssize(list->values), 0, 0, 0, 0, 0};
    words.insert(words.end(), list->values.begin(), list->values.end());
    add(words.data(), words.size() * sizeof(int64_t));
  }

  aclOpExecutor* executor_;
  uint32_t inputs_ = 0, outputs_ = 0, attributes_ = 0;
};

}  // namespace

#define ENTRY(name, ...)                                                                                     \
  extern "C" aclnnStatus name(void* workspace, uint64_t size, aclOpExecutor* executor, aclrtStream stream) { \
    return NnopbaseRunWithWorkspace(executor, stream, workspace, size);                                      \
  }                                                                                                          \
  extern "C" aclnnStatus name##GetWorkspaceSize(__VA_ARGS__, uint64_t* size, aclOpExecutor** executor)

// vllm-ascend 0.23.

ENTRY(aclnnQuantLightningIndexer, Tensor query, Tensor key, Tensor weights, Tensor query_scale, Tensor key_scale,
      Tensor query_lengths, Tensor key_lengths, Tensor table, int64_t query_mode, int64_t key_mode, Text query_layout,
      Text key_layout, int64_t count, int64_t mode, int64_t, int64_t, Tensor out) {
  return forward("aclnnLightningIndexerQuant", query, key, weights, query_scale, key_scale, query_lengths, key_lengths,
                 table, query_mode, key_mode, query_layout, key_layout, count, mode, out, size, executor);
}

ENTRY(aclnnMoeInitRoutingV3, Tensor x, Tensor ids, Tensor scale, Tensor offset, int64_t rows, int64_t capacity,
      int64_t experts, int64_t drop_mode, int64_t counts_type, bool gives_counts, int64_t quant_mode, Ints range,
      int64_t places_type, Tensor sorted, Tensor places, Tensor counts, Tensor sorted_scale) {
  return Node("MoeInitRoutingCustom", 4, 4, 9)
      .inputs(x, ids, scale, offset)
      .outputs(sorted, places, counts, sorted_scale)
      .attributes(rows, capacity, experts, drop_mode, counts_type, gives_counts, quant_mode, range, places_type)
      .tile(size, executor);
}

// vllm-ascend 0.35.

ENTRY(aclnnSparseFlashAttention, Tensor query, Tensor key, Tensor value, Tensor indices, Tensor table,
      Tensor query_lengths, Tensor key_lengths, Tensor query_rope, Tensor key_rope, double scale, int64_t block,
      Text query_layout, Text key_layout, int64_t mode, int64_t before, int64_t after, int64_t attention_mode,
      bool statistics, Tensor out, Tensor max, Tensor sum) {
  return forward("aclnnSparseFlashAttentionVllm", query, key, value, indices, table, query_lengths, key_lengths,
                 query_rope, key_rope, scale, block, query_layout, key_layout, mode, before, after, attention_mode,
                 statistics, out, max, sum, size, executor);
}

ENTRY(aclnnKvQuantSparseFlashAttention, Tensor query, Tensor key, Tensor value, Tensor indices, Tensor key_scale,
      Tensor value_scale, Tensor table, Tensor query_lengths, Tensor key_lengths, double scale, int64_t key_mode,
      int64_t value_mode, int64_t block, Text query_layout, Text key_layout, int64_t mode, int64_t before,
      int64_t after, int64_t attention_mode, int64_t scales_in_rows, int64_t tile, int64_t rope, Tensor out) {
  return forward("aclnnKvQuantSparseFlashAttentionVllm", query, key, value, indices, key_scale, value_scale, table,
                 query_lengths, key_lengths, scale, key_mode, value_mode, block, query_layout, key_layout, mode, before,
                 after, attention_mode, scales_in_rows, tile, rope, false, out, &kNoFloats, &kNoFloats, size, executor);
}

// Without compressed rows, this copy wants a ratio of 0 where CANN's documents give 1.
ENTRY(aclnnSparseFlashMlaMetadata, Tensor query_offsets, Tensor offsets, Tensor cmp_offsets, Tensor query_lengths,
      Tensor lengths, Tensor cmp_lengths, Tensor residual, Tensor top_k_lengths, Tensor cmp_top_k_lengths,
      int64_t heads, int64_t key_heads, int64_t head_size, int64_t batch, int64_t max_queries, int64_t max_keys,
      int64_t max_cmp_keys, int64_t top_k, int64_t cmp_top_k, int64_t ratio, int64_t mode, int64_t cmp_mode,
      int64_t left, int64_t right, Text query_layout, Text key_layout, bool has_cache, bool has_cmp_cache,
      Tensor metadata) {
  return check("aclnnSparseFlashMlaMetadataVllm", size, executor, query_offsets, offsets, cmp_offsets, query_lengths,
               lengths, cmp_lengths, residual, top_k_lengths, cmp_top_k_lengths, heads, key_heads, head_size, batch,
               max_queries, max_keys, max_cmp_keys, top_k, cmp_top_k, has_cmp_cache ? ratio : 0, mode, cmp_mode, left,
               right, query_layout, key_layout, has_cache, has_cmp_cache, metadata);
}

ENTRY(aclnnSparseFlashMla, Tensor query, Tensor cache, Tensor cmp_cache, Tensor indices, Tensor cmp_indices,
      Tensor table, Tensor cmp_table, Tensor query_offsets, Tensor offsets, Tensor cmp_offsets, Tensor query_lengths,
      Tensor lengths, Tensor cmp_lengths, Tensor residual, Tensor top_k, Tensor cmp_top_k, Tensor sinks,
      Tensor metadata, double scale, int64_t ratio, int64_t mode, int64_t cmp_mode, int64_t left, int64_t right,
      Text query_layout, Text key_layout, int64_t value_mode, bool returns_lse, Tensor out, Tensor lse) {
  return forward("aclnnSparseFlashMlaVllm", query, cache, cmp_cache, indices, cmp_indices, table, cmp_table,
                 query_offsets, offsets, cmp_offsets, query_lengths, lengths, cmp_lengths, residual, top_k, cmp_top_k,
                 sinks, metadata, scale, cmp_cache ? ratio : 0, mode, cmp_mode, left, right, query_layout, key_layout,
                 value_mode, returns_lse, out, lse, size, executor);
}

ENTRY(aclnnQuantLightningIndexerV2Metadata, Tensor query_offsets, Tensor key_offsets, Tensor query_lengths,
      Tensor key_lengths, Tensor residual, int64_t heads, int64_t key_heads, int64_t head_size, int64_t count,
      int64_t quant_mode, int64_t batch, int64_t max_queries, int64_t max_keys, Text query_layout, Text key_layout,
      int64_t mode, int64_t ratio, Tensor metadata) {
  return check("aclnnVllmAscendQuantLightningIndexerV2Metadata", size, executor, query_offsets, key_offsets,
               query_lengths, key_lengths, residual, kAbsent, kAbsent, heads, key_heads, head_size, count, quant_mode,
               batch, max_queries, max_keys, query_layout, key_layout, mode, ratio, kZero, kOne, kZero, kOne, metadata);
}

ENTRY(aclnnQuantLightningIndexerV2, Tensor query, Tensor key, Tensor weights, Tensor query_scale, Tensor key_scale,
      Tensor query_offsets, Tensor key_offsets, Tensor query_lengths, Tensor key_lengths, Tensor residual, Tensor table,
      Tensor index_offset, Tensor metadata, int64_t count, int64_t quant_mode, int64_t max_queries, Text query_layout,
      Text key_layout, int64_t mode, int64_t ratio, int64_t returns_values, Tensor indices, Tensor values) {
  // The copy can also pick candidate blocks and span several ranks. These are its defaults, with which it does neither.
  constexpr int64_t kNoCandidates = 3, kBlocks = 2048, kBlockSize = 8;
  return forward("aclnnVllmAscendQuantLightningIndexerV2", query, key, weights, query_scale, key_scale, query_offsets,
                 key_offsets, query_lengths, key_lengths, residual, table, index_offset, metadata, kAbsent, kAbsent,
                 kAbsent, count, quant_mode, max_queries, query_layout, key_layout, mode, ratio, returns_values,
                 kNoCandidates, kBlocks, kBlockSize, key->strides[0], key_scale->strides[0], false, kOne, kZero, kOne,
                 indices, values, &kNoInts, &kNoInts, size, executor);
}

// mindiesd 3.4.

ENTRY(aclnnBlockSparseAttention, Tensor query, Tensor key, Tensor value, Tensor mask, Tensor atten_mask,
      Ints block_shape, Ints query_lengths, Ints key_lengths, Tensor table, Text query_layout, Text key_layout,
      int64_t key_heads, int64_t mask_type, double scale, int64_t inner_precise, int64_t block_size, int64_t before,
      int64_t after, int64_t lse_flag, Tensor out, Tensor lse) {
  return Node("EagleBlockSparseAttention", 13, 2, 12)
      .inputs(query, key, value, mask, atten_mask, block_shape, query_lengths, key_lengths, table)
      .outputs(out, lse)
      .attributes(query_layout, key_layout, key_heads, mask_type, static_cast<float>(scale), inner_precise, block_size,
                  before, after, lse_flag, int64_t{0}, 0.0f)
      .tile(size, executor);
}
