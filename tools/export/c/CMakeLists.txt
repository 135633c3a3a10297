# Use it with add_subdirectory(), and link to the kernels that you call. Each is a static library.
cmake_minimum_required(VERSION 3.18)
project(turnout_kernels LANGUAGES C)

# The driver is the target CUDA::cuda_driver, if your project has that. Otherwise it is looked for here, and these two
# variables can say where it is.
if(NOT TARGET CUDA::cuda_driver)
  set(toolkits ${CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda /opt/cuda)
  find_path(CUDA_INCLUDE_DIR cuda.h HINTS ${toolkits} PATH_SUFFIXES include DOC "The folder of cuda.h")
  find_library(CUDA_DRIVER_LIBRARY NAMES cuda libcuda.so.1 PATHS ${toolkits} PATH_SUFFIXES lib64/stubs lib/stubs
               DOC "libcuda.so, or the toolkit's stub of it")
  if(NOT CUDA_INCLUDE_DIR)
    message(FATAL_ERROR "There is no cuda.h. Give its folder with -DCUDA_INCLUDE_DIR=DIR. It is in the CUDA toolkit, "
                        "and in the Python package nvidia-cuda-runtime-cu12.")
  endif()
  if(NOT CUDA_DRIVER_LIBRARY)
    message(STATUS "There is no CUDA driver. The kernels build without it, but to link a program, give it with "
                   "-DCUDA_DRIVER_LIBRARY=FILE.")
  endif()
endif()
find_package(Threads REQUIRED)

function(add_exported_kernel target source)
  add_library(${target} STATIC ${source})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_features(${target} PRIVATE c_std_99)
  target_compile_options(${target} PRIVATE -fno-fast-math $<$<STREQUAL:$<CONFIG>,>:-O2>)
  target_include_directories(${target} PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${target} PRIVATE Threads::Threads m)
  if(TARGET CUDA::cuda_driver)
    target_link_libraries(${target} PUBLIC CUDA::cuda_driver)
  else()
    target_include_directories(${target} SYSTEM PUBLIC ${CUDA_INCLUDE_DIR})
    if(CUDA_DRIVER_LIBRARY)
      target_link_libraries(${target} PUBLIC ${CUDA_DRIVER_LIBRARY})
    endif()
  endif()
endfunction()
