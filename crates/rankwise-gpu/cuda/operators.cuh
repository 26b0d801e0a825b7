// What each operator does to a format F. An `Element` *starts* as a `Partial`; partials are
// *combined*, made *canonical* and *finished*. Combining with `neutral()` changes no number.
//
// LONG says that an average may have more than 2^24 contributions.
#pragma once
#include "formats.cuh"

template <class F> struct Rounding {
  using Element = typename F::Stored;
  using Partial = typename F::Real;
  // Whether a canonical partial has the bits of its input and of its result.
  static constexpr bool VERBATIM = sizeof(Element) == sizeof(Partial);

  static INLINE Partial start(Element x, double) { return F::widen(x); }
  static INLINE Partial canonical(Partial x) { return F::canonical(x); }
  static INLINE Element finish(Partial x, u64) { return F::narrow(x); }
};

template <class F, bool LONG> struct op_sum : Rounding<F> {
  using Partial = typename F::Real;
  static INLINE Partial neutral() { return F::zero(); }
  static INLINE Partial combine(Partial a, Partial b) { return F::add(a, b); }
};

template <class F, bool LONG> struct op_prod : Rounding<F> {
  using Partial = typename F::Real;
  static INLINE Partial neutral() { return 1; }
  static INLINE Partial combine(Partial a, Partial b) { return F::multiply(a, b); }
};

template <class F, bool LONG> struct op_scaled_sum : op_sum<F, LONG> {
  static constexpr bool VERBATIM = false;
  static INLINE typename F::Real start(typename F::Stored x, double factor) {
    return F::multiply(F::widen(x), F::factor(factor));
  }
};

template <class F, bool LONG> struct FloatAverage : op_sum<F, LONG> {
  using Partial = typename F::Real;
  static constexpr bool VERBATIM = false;
  static INLINE typename F::Stored finish(Partial sum, u64 contributions) {
    // Rounding a quotient of floats through double gives what dividing the floats would.
    using Exact = Either<LONG, double, Partial>;
    return F::narrow(F::canonical(Partial(Exact(sum) / Exact(contributions))));
  }
};

template <class F, bool LONG> struct IntegerAverage {
  using Element = typename F::Stored;
  static constexpr int BITS = 8 * sizeof(Element) + (LONG ? 48 : 24);
  using Unsigned = Either<BITS <= 32, u32, Either<BITS <= 64, u64, u128>>;
  using Signed = Either<BITS <= 32, i32, Either<BITS <= 64, i64, i128>>;
  using Partial = Either<F::IS_SIGNED, Signed, Unsigned>;
  static constexpr bool VERBATIM = false;

  static INLINE Partial neutral() { return 0; }
  static INLINE Partial start(Element x, double) { return x; }
  static INLINE Partial combine(Partial a, Partial b) { return Unsigned(a) + Unsigned(b); }
  static INLINE Partial canonical(Partial x) { return x; }
  // Division is long code, and a copy for each element would take long to compile.
  static __device__ __noinline__ Element finish(Partial sum, u64 contributions) {
    return sum / Partial(contributions);
  }
};

template <class F, bool LONG>
using op_avg = Either<F::IS_FLOAT, FloatAverage<F, LONG>, IntegerAverage<F, LONG>>;

// The operators that work on stored bits.
template <class T> struct Unrounded {
  using Element = T;
  using Partial = T;
  static constexpr bool VERBATIM = true;

  static INLINE T start(T x, double) { return x; }
  static INLINE T canonical(T x) { return x; }
  static INLINE T finish(T x, u64) { return x; }
};

template <class F, bool LONG, class T = typename F::Stored> struct op_min : Unrounded<T> {
  static INLINE T neutral() { return F::GREATEST; }
  static INLINE T combine(T a, T b) { return F::template pick<true>(a, b); }
};

template <class F, bool LONG, class T = typename F::Stored> struct op_max : Unrounded<T> {
  static INLINE T neutral() { return F::LEAST; }
  static INLINE T combine(T a, T b) { return F::template pick<false>(a, b); }
};

template <class F, bool LONG, class T = typename F::Stored> struct op_and : Unrounded<T> {
  static INLINE T neutral() { return T(~0ull); }
  static INLINE T combine(T a, T b) { return a & b; }
};

template <class F, bool LONG, class T = typename F::Stored> struct op_or : Unrounded<T> {
  static INLINE T neutral() { return 0; }
  static INLINE T combine(T a, T b) { return a | b; }
};

template <class F, bool LONG, class T = typename F::Stored> struct op_xor : Unrounded<T> {
  static INLINE T neutral() { return 0; }
  static INLINE T combine(T a, T b) { return a ^ b; }
};
