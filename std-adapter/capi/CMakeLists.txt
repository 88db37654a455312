# Has Cargo build the C library, and installs it with its headers, stowmem.pc and a CMake package:
#
#   cmake -S std-adapter/capi -B build && cmake --build build && cmake --install build
cmake_minimum_required(VERSION 3.16)

file(READ include/stowmem.h header)
foreach(part MAJOR MINOR PATCH)
  string(REGEX MATCH "#define STOWMEM_VERSION_${part} ([0-9]+)" unused "${header}")
  set(${part} ${CMAKE_MATCH_1})
endforeach()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS include/stowmem.h)
project(stowmem VERSION ${MAJOR}.${MINOR}.${PATCH} DESCRIPTION "A device-memory allocator" LANGUAGES C)

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

find_program(STOWMEM_CARGO cargo HINTS ENV CARGO_HOME "$ENV{HOME}/.cargo" PATH_SUFFIXES bin)
if(NOT STOWMEM_CARGO)
  message(FATAL_ERROR "stowmem is written in Rust, and cargo was not found. Install Rust, or set STOWMEM_CARGO.")
endif()
set(STOWMEM_CARGO_TARGET_DIR "${PROJECT_BINARY_DIR}/cargo" CACHE PATH "Where Cargo builds")
if(CMAKE_BUILD_TYPE STREQUAL "Debug")
  set(profile dev)
  set(built "${STOWMEM_CARGO_TARGET_DIR}/debug")
else()
  set(profile release)
  set(built "${STOWMEM_CARGO_TARGET_DIR}/release")
endif()

# Every release keeps the symbols and structs of the earlier ones, so the soname never changes.
set(soname libstowmem_c.so.0)
set(shared libstowmem_c.so.${PROJECT_VERSION})
# What Rust's standard library needs of the system, for a static link.
set(system_libraries -lpthread -ldl -lm -lrt -lutil)
set(libraries "${PROJECT_BINARY_DIR}/lib")
file(MAKE_DIRECTORY "${libraries}")

add_custom_target(stowmem_libraries ALL
  COMMAND "${STOWMEM_CARGO}" rustc --lib --profile ${profile} --target-dir "${STOWMEM_CARGO_TARGET_DIR}"
          -- -C link-arg=-Wl,-soname,${soname}
  COMMAND "${CMAKE_COMMAND}" -E copy_if_different "${built}/libstowmem_c.a" "${libraries}"
  COMMAND "${CMAKE_COMMAND}" -E copy_if_different "${built}/libstowmem_c.so" "${libraries}/${shared}"
  COMMAND "${CMAKE_COMMAND}" -E create_symlink ${shared} "${libraries}/${soname}"
  COMMAND "${CMAKE_COMMAND}" -E create_symlink ${soname} "${libraries}/libstowmem_c.so"
  BYPRODUCTS "${libraries}/libstowmem_c.a" "${libraries}/${shared}"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  USES_TERMINAL VERBATIM)

# For add_subdirectory and FetchContent: the same targets as find_package gives.
set(stowmem_libraries "${libraries}")
set(stowmem_headers "${PROJECT_SOURCE_DIR}/include")
set(stowmem_scope GLOBAL)
configure_file(cmake/stowmem-targets.cmake.in stowmem-targets.cmake @ONLY)
include("${PROJECT_BINARY_DIR}/stowmem-targets.cmake")
add_dependencies(stowmem::stowmem stowmem_libraries)
add_dependencies(stowmem::static stowmem_libraries)

# Both descriptions find the rest from where they lie, so an installed tree can move.
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/stowmem")
file(RELATIVE_PATH headers_from_libraries "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
string(REPLACE ";" " " system_flags "${system_libraries}")
configure_file(cmake/stowmem.pc.in stowmem.pc @ONLY)
configure_file(cmake/stowmem-config.cmake.in stowmem-config.cmake @ONLY)
write_basic_package_version_file(stowmem-config-version.cmake COMPATIBILITY AnyNewerVersion)

install(DIRECTORY "${libraries}/" TYPE LIB USE_SOURCE_PERMISSIONS)
install(DIRECTORY include/ TYPE INCLUDE)
install(FILES "${PROJECT_BINARY_DIR}/stowmem.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
foreach(file config config-version targets)
  install(FILES "${PROJECT_BINARY_DIR}/stowmem-${file}.cmake" DESTINATION "${package_dir}")
endforeach()
install(FILES LICENSE-APACHE LICENSE-MIT TYPE DOC)
