#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if !defined(__GNUC__) || !defined(__SIZEOF_INT128__) || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "This file needs GCC or Clang, for a 64-bit little-endian machine."
#endif
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__
#error "Compile this file with -fno-fast-math: its checks must see infinities and NaNs."
#endif

/* cuda.h has unnamed unions, which -pedantic would report. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wpedantic"
#include <cuda.h>
#pragma GCC diagnostic pop

#if CUDA_VERSION < 12000
#error "This file needs the cuda.h of CUDA 12.0 or later."
#endif

/* Standard C promises literals of only 4,095 characters. The cubins are longer, and these compilers have no limit. */
#pragma GCC diagnostic ignored "-Woverlength-strings"

/* For what only some kernels use. A large bundle calls these thousands of times, and inlining them slows its build. */
#define TN_HELPER static __attribute__((unused, noinline))

__extension__ typedef __int128 tn_wide;
