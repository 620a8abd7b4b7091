# A user's project: it knows mie_ops only through find_package. run.sh builds and runs it.
cmake_minimum_required(VERSION 3.22)
project(mie_ops_c_tests LANGUAGES C CXX)

find_package(mie_ops 0.1 REQUIRED)
find_package(Threads REQUIRED)

set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
# Otherwise warnings in our headers would be hidden.
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)
add_compile_options(-g -pedantic-errors -Wall -Wextra -Werror)
add_compile_definitions(PACKAGE_VERSION="${mie_ops_VERSION}")

function(program name source library)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE ${library} ${ARGN})
endfunction()

program(answers ../abi/client.c mie_ops::mie_ops m)
program(calls calls.c mie_ops::mie_ops)
program(threads threads.c mie_ops::mie_ops Threads::Threads)
program(wrapper wrapper.cpp mie_ops::mie_ops)
program(answers_static ../abi/client.c mie_ops::static m)
program(threads_static threads.c mie_ops::static Threads::Threads)

add_subdirectory(../../examples/server server)
