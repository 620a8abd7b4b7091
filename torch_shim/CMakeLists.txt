find_package(Python REQUIRED COMPONENTS Interpreter)

# Found without importing it, which is slow and may need a device's libraries.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE torch_missing)
if(torch_missing)
  message(FATAL_ERROR "The shim needs PyTorch 2.10 or later, but ${Python_EXECUTABLE} has none")
endif()

# Conda keeps headers and libraries under the environment's prefix. An isolated build moves them every time.
get_filename_component(python_prefix "${Python_EXECUTABLE}/../.." ABSOLUTE)
find_path(torch_include torch/csrc/stable/library.h
  PATHS "${torch_dir}/include" "${python_prefix}/include" NO_DEFAULT_PATH NO_CACHE REQUIRED)
find_library(torch_cpu torch_cpu PATHS "${torch_dir}/lib" "${python_prefix}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp)
add_library(mie_ops_torch MODULE ${sources})
target_compile_features(mie_ops_torch PRIVATE cxx_std_17)
target_compile_definitions(mie_ops_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_compile_options(mie_ops_torch PRIVATE -Wall -Wextra)
target_include_directories(mie_ops_torch SYSTEM PRIVATE "${torch_include}")
target_link_libraries(mie_ops_torch PRIVATE mie_ops::mie_ops "${torch_cpu}" ${CMAKE_DL_LIBS})
set_target_properties(mie_ops_torch PROPERTIES
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 INSTALL_RPATH "$ORIGIN")
install(TARGETS mie_ops_torch LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")
