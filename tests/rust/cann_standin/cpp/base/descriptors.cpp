#include "base/descriptors.h"

#include <unordered_map>

namespace standin {
namespace {

auto& descriptors = *new std::unordered_map<const void*, std::pair<Kind, uint64_t>>;
uint64_t created = 0;

template <class Make>
auto* create(const char* function, Kind kind, Make make) {
  decltype(make())* handle = nullptr;
  api(function, [&] {
    handle = new auto(make());
    descriptors[handle] = {kind, ++created};
    ++live().descriptors;
  });
  return handle;
}

template <class Descriptor>
aclnnStatus destroy(const char* function, Kind kind, const Descriptor* handle) {
  const auto body = [&] {
    if (!handle) return;
    if (!serial_number(handle, kind)) violation(std::string(function) + " of a handle that is not live");
    descriptors.erase(handle);
    --live().descriptors;
    delete handle;
  };
  return api(function, body, Fallible::kNo);
}

Shape copied(const int64_t* values, uint64_t count) {
  if (count > 0 && !values) violation("a descriptor was created from a null array");
  return Shape(values, values + count);
}

}  // namespace

uint64_t serial_number(const void* handle, Kind kind) {
  const auto found = descriptors.find(handle);
  return found != descriptors.end() && found->second.first == kind ? found->second.second : 0;
}

}  // namespace standin

using namespace standin;

extern "C" {

aclTensor* aclCreateTensor(const int64_t* viewDims, uint64_t viewDimsNum, aclDataType dataType, const int64_t* stride,
                           int64_t offset, aclFormat format, const int64_t* storageDims, uint64_t storageDimsNum,
                           void* tensorData) {
  return create(__func__, Kind::kTensor, [&] {
    return aclTensor{.shape = copied(viewDims, viewDimsNum),
                     .strides = copied(stride, viewDimsNum),
                     .storage = copied(storageDims, storageDimsNum),
                     .dtype = dataType,
                     .format = format,
                     .offset = offset,
                     .data = static_cast<char*>(tensorData)};
  });
}

aclTensorList* aclCreateTensorList(const aclTensor* const* value, uint64_t size) {
  return create(__func__, Kind::kTensorList, [&] { return aclTensorList{{value, value + size}}; });
}

aclScalar* aclCreateScalar(void* value, aclDataType dataType) {
  return create(__func__, Kind::kScalar, [&] {
    element_size(dataType);
    return aclScalar{load(dataType, static_cast<uint8_t*>(value))};
  });
}

aclIntArray* aclCreateIntArray(const int64_t* value, uint64_t size) {
  return create(__func__, Kind::kIntArray, [&] { return aclIntArray{copied(value, size)}; });
}

aclnnStatus aclDestroyTensor(const aclTensor* tensor) { return destroy(__func__, Kind::kTensor, tensor); }
aclnnStatus aclDestroyScalar(const aclScalar* scalar) { return destroy(__func__, Kind::kScalar, scalar); }
aclnnStatus aclDestroyIntArray(const aclIntArray* array) { return destroy(__func__, Kind::kIntArray, array); }

// A list takes its tensors with it.
aclnnStatus aclDestroyTensorList(const aclTensorList* array) {
  std::vector<const aclTensor*> tensors;
  with_lock([&] {
    if (serial_number(array, Kind::kTensorList)) tensors = array->tensors;
  });
  for (const aclTensor* tensor : tensors) destroy(__func__, Kind::kTensor, tensor);
  return destroy(__func__, Kind::kTensorList, array);
}
}
