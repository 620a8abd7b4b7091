// The objects behind aclnn's opaque handles.
#pragma once

#include "base/tensor.h"

struct aclTensor {
  standin::Shape shape, strides, storage;
  aclDataType dtype;
  aclFormat format;
  int64_t offset;
  char* data;
};

struct aclTensorList {
  std::vector<const aclTensor*> tensors;
};

struct aclScalar {
  double value;
};

struct aclIntArray {
  standin::Shape values;
};

namespace standin {

enum class Kind { kTensor, kTensorList, kScalar, kIntArray };

/// The number that `handle` was given at its creation, or 0 unless it is a live descriptor of this kind.
uint64_t serial_number(const void* handle, Kind kind);

}  // namespace standin
