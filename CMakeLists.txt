cmake_minimum_required(VERSION 3.22)

file(STRINGS Cargo.toml version_line REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(mie_ops VERSION ${version} LANGUAGES C)

option(MIE_OPS_TORCH "Build the PyTorch shim, as the wheel does" OFF)

# Not GNUInstallDirs' choice of lib64, so that the wheel has one layout everywhere.
set(CMAKE_INSTALL_LIBDIR lib CACHE STRING "Where the libraries go, under the prefix")
include(GNUInstallDirs)

include(cmake/cargo.cmake)
include(cmake/package.cmake)
if(MIE_OPS_TORCH)
  enable_language(CXX)
  add_subdirectory(torch_shim)
endif()
