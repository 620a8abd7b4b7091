# Builds rust/capi with cargo, and offers the result as the target mie_ops::mie_ops.

find_program(CARGO cargo HINTS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin")
if(NOT CARGO)
  message(FATAL_ERROR "mie_ops needs Rust 1.94 or later, but cargo was not found")
endif()

if(DEFINED ENV{CARGO_TARGET_DIR})
  get_filename_component(target_dir "$ENV{CARGO_TARGET_DIR}" ABSOLUTE BASE_DIR "${PROJECT_SOURCE_DIR}")
else()
  set(target_dir "${PROJECT_SOURCE_DIR}/target")
endif()

# The soname is set in rust/capi/build.rs.
set(MIE_OPS_SONAME libmie_ops.so.1)
set(MIE_OPS_SHARED "${PROJECT_BINARY_DIR}/${MIE_OPS_SONAME}")
set(MIE_OPS_STATIC "${target_dir}/release/libmie_ops.a")

add_custom_target(mie_ops_cargo ALL
  COMMAND "${CARGO}" build --locked --release --package mie-capi --target-dir "${target_dir}"
  COMMAND "${CMAKE_COMMAND}" -E copy_if_different "${target_dir}/release/libmie_ops.so" "${MIE_OPS_SHARED}"
  BYPRODUCTS "${MIE_OPS_SHARED}"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  USES_TERMINAL VERBATIM)

add_library(mie_ops::mie_ops SHARED IMPORTED)
set_target_properties(mie_ops::mie_ops PROPERTIES
  IMPORTED_LOCATION "${MIE_OPS_SHARED}"
  IMPORTED_SONAME "${MIE_OPS_SONAME}"
  INTERFACE_INCLUDE_DIRECTORIES "${PROJECT_SOURCE_DIR}/include")
add_dependencies(mie_ops::mie_ops mie_ops_cargo)
