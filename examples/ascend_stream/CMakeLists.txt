# With CANN's set_env.sh sourced:
#   cmake -S examples/ascend_stream -B build/ascend_stream -DCMAKE_PREFIX_PATH=<where mie_ops is installed>
#   cmake --build build/ascend_stream && build/ascend_stream/ascend_stream
cmake_minimum_required(VERSION 3.22)
project(mie_ops_ascend_stream LANGUAGES CXX)

find_package(mie_ops REQUIRED)
# The program links CANN because it owns the device. mie_ops itself does not.
find_library(ASCENDCL ascendcl HINTS "$ENV{ASCEND_HOME_PATH}/lib64" REQUIRED)

add_executable(ascend_stream main.cpp)
target_compile_features(ascend_stream PRIVATE cxx_std_17)
target_link_libraries(ascend_stream PRIVATE mie_ops::mie_ops "${ASCENDCL}")
