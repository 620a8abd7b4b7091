# A C project that uses the library and headers inside the Python package.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES C)

find_package(mie_ops REQUIRED)
add_executable(through_cmake ../../abi/client.c)
target_link_libraries(through_cmake PRIVATE mie_ops::mie_ops m)
