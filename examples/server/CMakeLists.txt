# cmake -S examples/server -B build/server -DCMAKE_PREFIX_PATH=<where mie_ops is installed>
cmake_minimum_required(VERSION 3.22)
if(NOT DEFINED CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "")
endif()
project(mie_ops_server LANGUAGES CXX)

find_package(mie_ops REQUIRED)
find_package(Threads REQUIRED)

add_executable(server main.cpp)
target_compile_features(server PRIVATE cxx_std_17)
target_link_libraries(server PRIVATE mie_ops::mie_ops Threads::Threads)
