// CANN takes an operator's tiling and kernel from the first package that has its type, whoever's wrapper was called.
#pragma once

#include <string>
#include <vector>

namespace standin {

/// Those on `ASCEND_CUSTOM_OPP_PATH`, then those of `config.ini`.
std::vector<std::string> package_folders();
/// The label of the first package on the path with a kernel of this type, or "" if that is left to CANN itself.
std::string package_with_kernel(const std::string& type);

}  // namespace standin
