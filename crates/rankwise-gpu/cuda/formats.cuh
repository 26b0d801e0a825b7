// The element types. Each says how it is `Stored`, the `Real` type in which it is added and
// multiplied, and how two stored values compare. The bits are those of rankwise-reduce.
#pragma once
#include "base.cuh"

template <class T> struct Integer {
  using Stored = T;
  using Real = T;
  static constexpr bool IS_FLOAT = false, IS_SIGNED = T(-1) < T(1);
  static constexpr T LEAST = IS_SIGNED ? T(1ull << (8 * sizeof(T) - 1)) : 0, GREATEST = T(~LEAST);

  static INLINE T widen(T x) { return x; }
  static INLINE T narrow(T x) { return x; }
  static INLINE T canonical(T x) { return x; }
  static INLINE T zero() { return 0; }
  static INLINE T factor(double x) { return T(i64(x)); }
  static INLINE T add(T a, T b) { return T(Wrapping(a) + Wrapping(b)); }
  static INLINE T multiply(T a, T b) { return T(Wrapping(a) * Wrapping(b)); }
  template <bool LESSER> static INLINE T pick(T a, T b) { return (a < b) == LESSER ? a : b; }

private:
  using Wrapping = Either<sizeof(T) <= 4, u32, u64>;
};

// `Bits` is signed. TOP is the greatest value that is no NaN.
template <class Bits, class Computed, Bits TOP, Bits NOT_A_NUMBER> struct Float {
  using Stored = Bits;
  using Real = Computed;
  static constexpr bool IS_FLOAT = true;
  static constexpr Bits SIGN = Integer<Bits>::LEAST, LEAST = SIGN | TOP, GREATEST = TOP;

  static INLINE float canonical(float x) { return x == x ? x : __int_as_float(0x7fc00000); }
  static INLINE double canonical(double x) {
    return x == x ? x : __longlong_as_double(0x7ff8000000000000);
  }
  // Adding +0 would turn -0 into +0.
  static INLINE Real zero() { return Real(-0.0); }
  static INLINE Real factor(double x) { return Real(x); }
  static INLINE Real add(Real a, Real b) { return a + b; }
  static INLINE Real multiply(Real a, Real b) { return a * b; }

  template <bool LESSER> static INLINE Bits pick(Bits a, Bits b) {
    if ((a & ~SIGN) > TOP || (b & ~SIGN) > TOP) return NOT_A_NUMBER;
    // Floats order like their bits as signed integers, except that two negatives swap.
    bool a_is_less = (a < b) != ((a & b) < 0);
    return a_is_less == LESSER ? a : b;
  }
};

INLINE float widen_half(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// Drops the low `places` bits, rounding to nearest, ties to even.
INLINE u32 round_off(u32 bits, int places) {
  return (bits + (1u << (places - 1)) - 1 + (bits >> places & 1)) >> places;
}

// Rounds to an 8-bit float. What is finite and out of range becomes the largest finite value.
template <int FRACTION_BITS, u32 LARGEST, u32 NOT_A_NUMBER, bool HAS_INFINITY>
INLINE i8 narrow_to_byte(float x) {
  constexpr u32 DROPPED = 23 - FRACTION_BITS, INFINITE = 0x7f800000;
  constexpr u32 REBIAS = (128 - (1 << (6 - FRACTION_BITS))) << 23;
  // The last place of this power of two is worth the least subnormal, so adding it rounds.
  constexpr u32 PIVOT = REBIAS + ((1 + DROPPED) << 23);
  u32 sign = __float_as_uint(x) >> 24 & 0x80, magnitude = __float_as_uint(fabsf(x));
  if (HAS_INFINITY && magnitude == INFINITE) return sign | (LARGEST + 1);
  if (magnitude >= INFINITE) return NOT_A_NUMBER;
  u32 subnormal = __float_as_uint(fabsf(x) + __uint_as_float(PIVOT)) - PIVOT;
  u32 normal = round_off(magnitude - REBIAS, DROPPED);
  return sign | min(magnitude < REBIAS + (1 << 23) ? subnormal : normal, LARGEST);
}

// `narrow` is given only the canonical NaN.
namespace format {

using i8 = Integer<::i8>;
using i16 = Integer<::i16>;
using i32 = Integer<::i32>;
using i64 = Integer<::i64>;
using u8 = Integer<::u8>;
using u16 = Integer<::u16>;
using u32 = Integer<::u32>;
using u64 = Integer<::u64>;

struct f64 : Float<::i64, double, 0x7ff0000000000000, 0x7ff8000000000000> {
  static INLINE double widen(Stored x) { return __longlong_as_double(x); }
  static INLINE Stored narrow(double x) { return __double_as_longlong(x); }
};

struct f32 : Float<::i32, float, 0x7f800000, 0x7fc00000> {
  static INLINE float widen(Stored x) { return __int_as_float(x); }
  static INLINE Stored narrow(float x) { return __float_as_int(x); }
};

struct f16 : Float<::i16, float, 0x7c00, 0x7e00> {
  static INLINE float widen(Stored x) { return widen_half(x); }
  static INLINE Stored narrow(float x) {
    Stored bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return x == x ? bits : 0x7e00;
  }
};

struct bf16 : Float<::i16, float, 0x7f80, 0x7fc0> {
  static INLINE float widen(Stored x) { return __uint_as_float(::u32(x) << 16); }
  static INLINE Stored narrow(float x) { return round_off(__float_as_uint(x), 16); }
};

struct f8e5m2 : Float<::i8, float, 0x7c, 0x7e> {
  static INLINE float widen(Stored x) { return widen_half(::u32(x) << 8); }
  static INLINE Stored narrow(float x) { return narrow_to_byte<2, 0x7b, 0x7e, true>(x); }
};

struct f8e4m3 : Float<::i8, float, 0x7e, 0x7f> {
  static INLINE float widen(Stored x) {
    // In an f16's fields, the bits spell a value 256 times too small.
    ::u32 magnitude = x & 0x7f, half = (x & 0x80) << 8 | magnitude << 7;
    return widen_half(magnitude == 0x7f ? 0x7e00 : half) * 256.0f;
  }
  static INLINE Stored narrow(float x) { return narrow_to_byte<3, 0x7e, 0x7f, false>(x); }
};

} // namespace format
