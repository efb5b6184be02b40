# add_subdirectory() gives a firmware the target `secoc`. On Linux, `secoc_linux` adds the port, and an install
# gives find_package(secoc) the same two as `secoc::secoc` and `secoc::secoc_linux`, and a file for pkg-config.
# After `generate --prefix brake` they are `secoc_brake` and `secoc_brake_linux`, so several nodes can be in one
# build, and in one program.
cmake_minimum_required(VERSION 3.13)

file(STRINGS secoc_config.h prefix REGEX "^#define SECOC_PREFIX ")
string(REPLACE "#define SECOC_PREFIX " "_" name "secoc${prefix}")
file(STRINGS secoc_node.h version REGEX "^#define SECOC_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(${name} VERSION ${version} LANGUAGES C)
if(TARGET ${name})
  message(FATAL_ERROR "This build has another secoc node. Give each its own `secoc generate --prefix`.")
endif()

file(GLOB library_sources CONFIGURE_DEPENDS src/*.c)
add_library(${name} STATIC secoc_node.c ${library_sources})
target_include_directories(${name} PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}> $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_compile_features(${name} PUBLIC c_std_99)
if(CMAKE_C_COMPILER_ID MATCHES "GNU|Clang")
  target_compile_options(${name} PRIVATE -ffreestanding -ffunction-sections -fdata-sections)
  target_link_options(${name} INTERFACE -Wl,--gc-sections)
endif()

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  find_package(OpenSSL REQUIRED COMPONENTS Crypto)
  add_library(${name}_linux STATIC ports/aes_openssl.c ports/linux/link.c ports/linux/secoc_linux.c)
  target_include_directories(${name}_linux PUBLIC
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/ports> $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/ports/linux>)
  target_compile_definitions(${name}_linux PUBLIC _GNU_SOURCE)
  target_link_libraries(${name}_linux PUBLIC ${name} OpenSSL::Crypto rt)
  set_target_properties(${name} ${name}_linux PROPERTIES POSITION_INDEPENDENT_CODE ON)

  add_executable(${name}-node ports/linux/main.c ports/linux/frame_text.c)
  target_link_libraries(${name}-node PRIVATE ${name}_linux)

  file(GLOB headers *.h include/*.h)
  install(FILES ${headers} ports/secoc_aes.h ports/linux/link.h ports/linux/secoc_linux.h DESTINATION include/${name})
  install(TARGETS ${name} ${name}_linux EXPORT ${name} ARCHIVE DESTINATION lib INCLUDES DESTINATION include/${name})
  install(EXPORT ${name} NAMESPACE secoc:: FILE targets.cmake DESTINATION lib/cmake/${name})

  include(CMakePackageConfigHelpers)
  write_basic_package_version_file(${name}-config-version.cmake COMPATIBILITY SameMinorVersion)
  file(WRITE ${PROJECT_BINARY_DIR}/${name}-config.cmake [[
include(CMakeFindDependencyMacro)
find_dependency(OpenSSL COMPONENTS Crypto)
include("${CMAKE_CURRENT_LIST_DIR}/targets.cmake")
]])
  install(FILES ${PROJECT_BINARY_DIR}/${name}-config.cmake ${PROJECT_BINARY_DIR}/${name}-config-version.cmake
          DESTINATION lib/cmake/${name})
  set(libraries "-l${name}_linux -l${name} -lcrypto")
  configure_file(secoc.pc.in ${name}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${name}.pc DESTINATION lib/pkgconfig)
endif()
