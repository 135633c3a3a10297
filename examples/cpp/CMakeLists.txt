# Export the kernels first. docs/from-cpp.md has the commands.
cmake_minimum_required(VERSION 3.18)
project(paged_attention LANGUAGES C CXX)

set(KERNELS "" CACHE PATH "The folder that `turnout export` wrote")
if(NOT EXISTS "${KERNELS}/attention.h")
  message(FATAL_ERROR "Give the folder that `turnout export` wrote, as in -DKERNELS=build/kernels.")
endif()
add_subdirectory("${KERNELS}" kernels)

add_executable(paged_attention main.cpp)
target_compile_features(paged_attention PRIVATE cxx_std_17)
target_link_libraries(paged_attention PRIVATE turnout_attention turnout_output_gate)
