// Vectors of floats, and the arithmetic on them.
//
// The compiler maps arithmetic on these types to the CPU's instructions. Only their width, the
// widening of weights and the products of integers differ between CPUs.

#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// A function that is always inlined is compiled anew for each constant argument.
#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define PREFETCH_TO_L2(address) __builtin_prefetch((const void *)(address), 0, 2)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef int64_t Int;

enum { DONE, OUT_OF_MEMORY, OUT_OF_RANGE };  // what an exported function returns

INLINE Int divide_up(Int a, Int b) { return (a + b - 1) / b; }

#if defined(__AVX512BW__)
#include <immintrin.h>
#define LANES 16
#define TILE_TOKENS 6  // a tile of a matmul fills 32 registers
#elif defined(__AVX2__) && defined(__F16C__)
#include <immintrin.h>
#define LANES 8
#define TILE_TOKENS 3  // or 16
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#define TILE_TOKENS 6
#else
#define LANES 4
#define TILE_TOKENS 3
#endif

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Bits __attribute__((vector_size(4 * LANES)));  // a comparison gives 1s or 0s
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));  // two in each lane
typedef float Four __attribute__((vector_size(16)));

// Without this, GCC reads a vector from memory again at every use.
#if defined(__x86_64__)
#define KEEP_IN_A_REGISTER(x) __asm__("" : "+v"(x))
#else
#define KEEP_IN_A_REGISTER(x)
#endif

INLINE Vector all(float x) { return x - (Vector){0}; }

INLINE Vector choose(Bits condition, Vector yes, Vector no) {
    return (Vector)((condition & (Bits)yes) | (~condition & (Bits)no));
}

INLINE Vector larger(Vector a, Vector b) { return choose(a > b, a, b); }

INLINE Vector absolute(Vector x) { return larger(x, -x); }

INLINE Vector load(const void *from) {
    Vector x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(float *to, Vector x) { memcpy(to, &x, sizeof x); }

// The same for the end of an array, where `left` values remain. Lanes beyond them get `padding`.
INLINE Vector load_some(const float *from, Int left, float padding) {
    if (left >= LANES) return load(from);
    Vector x = all(padding);
    memcpy(&x, from, left * sizeof(float));
    return x;
}

INLINE void store_some(float *to, Int left, Vector x) {
    if (left >= LANES) store(to, x);
    else memcpy(to, &x, left * sizeof(float));
}

INLINE Vector load_half(const uint16_t *from) {
#if defined(__AVX512BW__)
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
#elif defined(__AVX2__) && defined(__F16C__)
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
#elif defined(__aarch64__)
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
#else
    Bits half = {from[0], from[1], from[2], from[3]};
    Bits magnitude = half & 0x7fff;
    Vector x = (Vector)(magnitude << 13) * 0x1p112f;  // the exponent's bias goes from 15 to 127
    x = choose(magnitude >= 0x7c00, (Vector)((Bits)x | 0x7f800000), x);  // infinity and NaN
    return choose(half >= 0x8000, -x, x);
#endif
}

INLINE Shorts load_int8(const int8_t *from) {
#if defined(__AVX512BW__)
    return (Shorts)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)from));
#elif defined(__AVX2__) && defined(__F16C__)
    return (Shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
#elif defined(__aarch64__)
    return vmovl_s8(vld1_s8(from));
#else
    return (Shorts){from[0], from[1], from[2], from[3], from[4], from[5], from[6], from[7]};
#endif
}

INLINE Vector to_floats(Bits x) {
#if LANES == 16
    return _mm512_cvtepi32_ps((__m512i)x);
#elif LANES == 8
    return _mm256_cvtepi32_ps((__m256i)x);
#else
    return (Vector){x[0], x[1], x[2], x[3]};
#endif
}

// Multiply a by b, and add two of the products to each of the sums.
INLINE Bits add_products(Bits sums, Shorts a, Shorts b) {
#if defined(__AVX512BW__) && defined(__AVX512VNNI__)
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));  // GCC would copy the sums
    return sums;
#elif defined(__AVX512BW__)
    return sums + (Bits)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__) && defined(__F16C__)
    return sums + (Bits)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__aarch64__)
    return vmlal_high_s16(vmlal_s16(sums, vget_low_s16(a), vget_low_s16(b)), a, b);
#else
    Bits low = (Bits){a[0], a[1], a[2], a[3]} * (Bits){b[0], b[1], b[2], b[3]};
    Bits high = (Bits){a[4], a[5], a[6], a[7]} * (Bits){b[4], b[5], b[6], b[7]};
    return sums + low + high;
#endif
}

// A vector's quarters, or its halves, added up.
INLINE Four fold(Vector x) {
#if LANES == 16
    __m256 y = _mm512_castps512_ps256(x) + (__m256)_mm512_extractf64x4_pd((__m512d)x, 1);
    return _mm256_castps256_ps128(y) + _mm256_extractf128_ps(y, 1);
#elif LANES == 8
    return _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
#else
    return x;
#endif
}

INLINE float sum(Vector x) {
    Four f = fold(x);
    return (f[0] + f[1]) + (f[2] + f[3]);
}

// The sums of four vectors, in fewer instructions than one by one.
INLINE Four four_sums(const Vector x[4]) {
    Four a = fold(x[0]), b = fold(x[1]), c = fold(x[2]), d = fold(x[3]);
    Four ab = (Four){a[0], a[2], b[0], b[2]} + (Four){a[1], a[3], b[1], b[3]};
    Four cd = (Four){c[0], c[2], d[0], d[2]} + (Four){c[1], c[3], d[1], d[3]};
    return (Four){ab[0], ab[2], cd[0], cd[2]} + (Four){ab[1], ab[3], cd[1], cd[3]};
}

INLINE float largest(Vector x) {
    float top = x[0];
    for (int i = 1; i < LANES; i++) top = MAX(x[i], top);
    return top;
}

#define ROUNDER 0x1.8p23f  // adding this rounds to a whole number, in the low bits

// exp(x) for x <= 0. With x = n ln 2 + r, it is 2^n times exp(r), and r is small enough for a
// Taylor series. A NaN stays a NaN.
INLINE Vector exponential(Vector x) {
    Bits tiny = x < -87.0f;
    x = choose(tiny, all(0), x);
    Vector rounded = x * 1.44269504f + ROUNDER;
    Vector n = rounded - ROUNDER;
    Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, for precision
    Vector series = all(1);
    UNROLL for (int i = 7; i > 0; i--) series = 1.0f + series * (r * (1.0f / i));
    Vector power = (Vector)((((Bits)rounded + 127) & 0xff) << 23);
    return choose(tiny, all(0), series * power);
}

INLINE Vector gelu(Vector x, bool tanh_form) {
    Vector size = absolute(x);
    Vector tail;  // the share of the distribution that lies beyond |x|
    if (tanh_form) {
        Vector e = exponential(-1.59576912f * size * (1.0f + 0.044715f * size * size));
        tail = e / (1.0f + e);
    } else {  // Abramowitz and Stegun's formula 7.1.26 for erf, whose error is under 1.5e-7
        const float terms[] = {1.06140543f, -1.45315203f, 1.42141374f, -0.28449674f, 0.25482959f};
        Vector t = 1.0f / (1.0f + 0.3275911f * 0.70710678f * size);
        Vector series = all(0);
        UNROLL for (int i = 0; i < 5; i++) series = (series + terms[i]) * t;
        tail = 0.5f * series * exponential(-0.5f * size * size);
    }
    return x * choose(x > 0, 1.0f - tail, tail);
}
