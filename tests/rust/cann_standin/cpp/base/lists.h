// How the attention kernels read a list of keys. None stops at a -1: each takes as many slots as the query sees keys.
#pragma once

#include <algorithm>
#include <optional>

#include "base/tensor.h"

namespace standin {

/// A result that depends on what was left in the workspace. It is finite, as the real one would be.
constexpr double kStale = 7;

/// The keys that the kernel attends to, or nothing if the result is undefined. Only a kernel that `masks` passes over
/// slots without a visible key, and then no entry may follow a -1.
inline std::optional<Shape> listed_keys(const Row& entries, int64_t block, int64_t visible, bool masks) {
  Shape keys;
  bool has_hole = false;
  for (int64_t slot = 0; slot < std::ssize(entries) && slot * block < visible; ++slot) {
    const int64_t first = entries[slot] * block;
    const int64_t count = first < 0 ? 0 : std::min({block, visible - first, visible - slot * block});
    if (count > 0 ? has_hole : !masks) return std::nullopt;
    has_hole |= first < 0;
    for (int64_t j = first; j < first + count; ++j) keys.push_back(j);
  }
  if (keys.empty() && visible > 0) return std::nullopt;
  return keys;
}

}  // namespace standin
