// Runs a package's tiling function, which is where the makers check most of an operator's arguments.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "wrappers.h"

namespace makers {

/// `gert::Shape`. Like every layout here it is declared by hand, as far as the packages' binaries read it.
struct Shape {
  size_t rank = 0;
  int64_t sizes[25] = {};
  char reserved[40] = {};

  explicit Shape(const std::vector<int64_t>& values = {});
};

struct Operand {
  std::vector<int64_t> shape, strides;
  int32_t dtype;
  /// The contents of a list, which the tiling may read. It cannot read a tensor's.
  std::optional<std::vector<int64_t>> values;
};

/// One call of an operator, in the order of its definition.
struct Node {
  std::string type;
  std::vector<std::optional<Operand>> inputs, outputs;
  /// The bytes of each.
  std::vector<std::string> attributes;
};

/// The size of the workspace, or nothing if the tiling rejects the node. The first package on the path that has the
/// type does the work, as in CANN.
std::optional<uint64_t> tile(const Node& node);

}  // namespace makers
