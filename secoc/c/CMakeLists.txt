# add_subdirectory() gives a firmware the target `secoc`. On Linux, `secoc_linux` adds the port.
cmake_minimum_required(VERSION 3.13)
project(secoc_node C)

file(GLOB library_sources CONFIGURE_DEPENDS src/*.c)
add_library(secoc STATIC secoc_node.c ${library_sources})
target_include_directories(secoc PUBLIC . include)
target_compile_features(secoc PUBLIC c_std_99)
if(CMAKE_C_COMPILER_ID MATCHES "GNU|Clang")
  target_compile_options(secoc PRIVATE -ffreestanding -ffunction-sections -fdata-sections)
  target_link_options(secoc INTERFACE -Wl,--gc-sections)
endif()

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  find_package(OpenSSL REQUIRED COMPONENTS Crypto)
  add_library(secoc_linux STATIC ports/aes_openssl.c ports/linux/link.c ports/linux/secoc_linux.c)
  target_include_directories(secoc_linux PUBLIC ports ports/linux)
  target_compile_definitions(secoc_linux PUBLIC _GNU_SOURCE)
  target_link_libraries(secoc_linux PUBLIC secoc OpenSSL::Crypto)

  add_executable(secoc-node ports/linux/main.c ports/linux/frame_text.c)
  target_link_libraries(secoc-node PRIVATE secoc_linux)
endif()
