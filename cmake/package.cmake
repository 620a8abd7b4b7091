# Installs the libraries, the headers, the CMake package and the pkg-config file. The result can be moved.

include(CMakePackageConfigHelpers)

set(MIE_OPS_SYSTEM_LIBRARIES -lpthread -ldl -lm)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/mie_ops")

install(PROGRAMS "${MIE_OPS_SHARED}" DESTINATION "${CMAKE_INSTALL_LIBDIR}")
if(SKBUILD)
  # A wheel cannot hold a symbolic link, but the linker follows a script as well. It leaves out the archive for size.
  file(WRITE "${PROJECT_BINARY_DIR}/link/libmie_ops.so" "INPUT(${MIE_OPS_SONAME})\n")
else()
  file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/link")
  file(CREATE_LINK "${MIE_OPS_SONAME}" "${PROJECT_BINARY_DIR}/link/libmie_ops.so" SYMBOLIC)
  install(FILES "${MIE_OPS_STATIC}" DESTINATION "${CMAKE_INSTALL_LIBDIR}")
endif()
install(DIRECTORY "${PROJECT_BINARY_DIR}/link/" DESTINATION "${CMAKE_INSTALL_LIBDIR}")
install(DIRECTORY include/ DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")

configure_package_config_file(cmake/mie_opsConfig.cmake.in mie_opsConfig.cmake
  INSTALL_DESTINATION "${package_dir}"
  PATH_VARS CMAKE_INSTALL_LIBDIR CMAKE_INSTALL_INCLUDEDIR)
# Releases only add, so any later one will do.
write_basic_package_version_file(mie_opsConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/mie_opsConfig.cmake" "${PROJECT_BINARY_DIR}/mie_opsConfigVersion.cmake"
  DESTINATION "${package_dir}")

file(RELATIVE_PATH MIE_OPS_PC_TO_INCLUDE "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
list(JOIN MIE_OPS_SYSTEM_LIBRARIES " " MIE_OPS_PC_PRIVATE)
configure_file(cmake/mie_ops.pc.in mie_ops.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/mie_ops.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
