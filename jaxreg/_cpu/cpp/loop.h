// Runs a list of elementwise operations and reductions in one pass over memory.
//
// The rows are cut into tiles of about a thousand numbers. Each instruction runs over a whole tile
// before the next begins, so choosing it costs little, and all that lies between the operands and
// the results stays in the L1 cache. _cpu/loop.py writes the instructions.
#pragma once

#include <initializer_list>

#include "simd.h"

namespace jaxreg {
namespace {

typedef std::int32_t Integers __attribute__((vector_size(4 * kLanes)));

INLINE inline Vec splat(float x) { return x - Vec{}; }

// As in XLA, a NaN wins, and 0 is above -0.
INLINE inline Vec maximum(Vec a, Vec b) {
  return (Vec)(((Integers)(a > b ? a : b) & (Integers)(b > a ? b : a)) | (a != a) | (b != b));
}

// e^x = 2^n (1 + rest), where n is the integer nearest to x / ln 2.
struct Exponential {
  INLINE explicit Exponential(Vec x) {
    constexpr float kRounder = 0x1.8p23f;  // Adding it leaves an integer in the lowest bits.
    const Vec shifted = x * 1.44269504f + kRounder, whole = shifted - kRounder;
    n = (Integers)((Bits)shifted - (Bits)splat(kRounder));
    // The first part of ln 2 is short enough for its product to be exact.
    const Vec r = x - whole * 0x1.62e4p-1f - whole * 0x1.7f7d1cp-20f;
    Vec series = r * (1.0f / 5040) + 1.0f / 720;
    for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f}) series = series * r + term;
    rest = series * (r * r) + r;
  }
  INLINE static Vec two_to(Integers n) { return (Vec)(((Bits)n + 127) << 23); }

  Integers n;
  Vec rest;
};

// A NaN fails both comparisons, and stays.
INLINE inline Vec clamp(Vec x, float low, float high) {
  x = low > x ? low : x;
  return high < x ? high : x;
}

INLINE inline Vec exponential(Vec x) {
  const Exponential e(clamp(x, -104, 89));  // Beyond them lie 0 and infinity.
  const Integers half = e.n >> 1;           // 2^n itself may not be a float.
  const Vec part = Exponential::two_to(half);
  return (e.rest * part + part) * Exponential::two_to(e.n - half);
}

// With m = e^(2|x|) - 1, it is m / (m + 2), which is as accurate near 0 as anywhere.
INLINE inline Vec hyperbolic_tangent(Vec x) {
  const Bits sign = (Bits)x & 0x80000000;
  const Vec size = (Vec)((Bits)x ^ sign);
  const Exponential e(2 * (10 < size ? 10 : size));
  const Vec power = Exponential::two_to(e.n), m = e.rest * power + (power - 1);
  return (Vec)((Bits)(m / (m + 2)) | sign);
}

INLINE inline Vec square_root(Vec x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = sqrtf(x[lane]);
  return x;
}

constexpr Index kTileSize = 768, kUnrolled = 4;

// Where a slot's numbers for the current tile lie. A scalar is a few vectors that are read again.
struct Place {
  float* at;
  Index step;
};

template <class F>
INLINE inline void map(Index size, float* to, Place a, Place b, Place c, F f) {
  for (; size >= kUnrolled * kLanes; size -= kUnrolled * kLanes) {
    Vec results[kUnrolled];
    UNROLLED for (int i = 0; i < kUnrolled; ++i) results[i] =
        f(load(a.at + i * kLanes), load(b.at + i * kLanes), load(c.at + i * kLanes));
    UNROLLED for (int i = 0; i < kUnrolled; ++i) store(to + i * kLanes, results[i]);
    to += kUnrolled * kLanes, a.at += a.step, b.at += b.step, c.at += c.step;
  }
  each_vector(0, size, [&](Index i, Index n) INLINE {
    store(to + i, f(load(a.at + i, n), load(b.at + i, n), load(c.at + i, n)), n);
  });
}

// `f` joins two vectors, and joining `neutral` changes nothing.
template <class F>
INLINE inline Vec fold_row(const float* row, Index columns, float neutral, F f) {
  Vec even = splat(neutral), odd = even;  // Two chains hide the latency of `f`.
  Index c = 0;
  for (; c + 2 * kLanes <= columns; c += 2 * kLanes)
    even = f(even, load(row + c)), odd = f(odd, load(row + c + kLanes));
  each_vector(c, columns, [&](Index c, Index n) INLINE {
    even = f(even, first_lanes(n) ? load(row + c, n) : neutral);
  });
  return f(even, odd);
}

// Joins the lanes, so that each holds the result.
template <class F>
INLINE inline float fold_lanes(Vec v, F f) {
  UNROLLED for (int half = kLanes; half > 1; half /= 2) v = f(zip<0>(v, v), zip<kLanes / 2>(v, v));
  return v[0];
}

inline void run_instruction(const Instruction& instruction, const Place* places, Index rows,
                            Index columns) {
  float* to = places[instruction.to].at;
  const Place a = places[instruction.a], b = places[instruction.b], c = places[instruction.c];
  const Index size = instruction.is_per_row ? rows : rows * columns;
  const auto add = [](Vec x, Vec y) INLINE { return x + y; };
  const auto larger = [](Vec x, Vec y) INLINE { return maximum(x, y); };

#define ELEMENTWISE(name, expression)                                    \
  case Op::name:                                                         \
    return map(size, to, a, b, c,                                        \
               [](Vec x, [[maybe_unused]] Vec y, [[maybe_unused]] Vec z) \
                   INLINE -> Vec { return expression; })
  // A Boolean is 0 or 1.
  switch (Op(instruction.op)) {
    ELEMENTWISE(kAdd, x + y);
    ELEMENTWISE(kSubtract, x - y);
    ELEMENTWISE(kMultiply, x * y);
    ELEMENTWISE(kDivide, x / y);
    ELEMENTWISE(kMaximum, maximum(x, y));
    ELEMENTWISE(kNegate, -x);
    ELEMENTWISE(kSqrt, square_root(x));
    ELEMENTWISE(kExp, exponential(x));
    ELEMENTWISE(kTanh, hyperbolic_tangent(x));
    ELEMENTWISE(kEqual, x == y ? splat(1) : Vec{});
    ELEMENTWISE(kLess, x < y ? splat(1) : Vec{});
    ELEMENTWISE(kAtMost, x <= y ? splat(1) : Vec{});
    ELEMENTWISE(kSelect, x != 0 ? z : y);
    case Op::kSpread:  // It writes a register, which has room for the last vector's overhang.
      for (Index row = 0; row < rows; ++row)
        for (Index i = 0; i < columns; i += kLanes) store(to + row * columns + i, splat(a.at[row]));
      return;
    case Op::kRowSum:
      for (Index row = 0; row < rows; ++row)
        to[row] = sum(fold_row(a.at + row * columns, columns, 0, add));
      return;
    case Op::kRowMax:
      for (Index row = 0; row < rows; ++row)
        to[row] = fold_lanes(fold_row(a.at + row * columns, columns, -INFINITY, larger), larger);
      return;
  }
#undef ELEMENTWISE
}

// The rows from `begin` to `end`. Their column sums go to `partial`, one after another.
void loop_over_rows(const Loop& loop, const Place* shared, Index tile_rows, Index begin, Index end,
                    float* partial) {
  const Index columns = loop.columns, stride = padded(tile_rows * columns) + kLanes;
  const Buffer<Place> places(loop.slot_count);
  Index registers = 0, streams = 0;
  for (Index i = 0; i < loop.slot_count; ++i) {
    registers += loop.slots[i].kind == Kind::kRegister || loop.slots[i].kind == Kind::kColumnSum;
    streams += loop.slots[i].kind == Kind::kFull;
  }
  const Buffer memory(registers * stride, true);
  for (Index i = 0, used = 0; i < loop.slot_count; ++i) {
    places[i] = shared[i];
    if (!places[i].at) places[i].at = memory + used++ * stride;
  }

  // Each instruction first asks for its share of the next tile's cache lines.
  const Index lines = ceil_div(tile_rows * columns, 16), share = ceil_div(lines, loop.code_size);
  const Buffer<std::uintptr_t> next(streams);
  for (Index row = begin; row < end; row += tile_rows) {
    for (Index i = 0, stream = 0; i < loop.slot_count; ++i) {
      const Slot slot = loop.slots[i];
      if (slot.kind == Kind::kPerRow) places[i].at = slot.data + row;
      if (slot.kind != Kind::kFull) continue;
      places[i].at = slot.data + row * columns;
      next[stream++] = std::uintptr_t(places[i].at) + tile_rows * columns * sizeof(float);
    }
    for (Index i = 0; i < loop.code_size; ++i) {
      for (Index stream = 0; stream < streams; ++stream)
        for (Index line = i * share; line < min(lines, (i + 1) * share); ++line)
          __builtin_prefetch((const void*)(next[stream] + 64 * line), 0, 2);
      run_instruction(loop.code[i], places, min(tile_rows, end - row), columns);
    }
  }

  for (Index i = 0; i < loop.slot_count; ++i) {
    if (loop.slots[i].kind != Kind::kColumnSum) continue;
    add_parts(places[i].at, tile_rows, columns, columns, partial);
    partial += columns;
  }
}

void run_loop(Pool pool, const Loop& loop) {
  const Index columns = loop.columns, tile_rows = max(1, kTileSize / columns);
  const Index length = tile_rows * ceil_div(max(32, 32768 / columns), tile_rows);
  const Index tasks = ceil_div(loop.rows, length);

  // All tasks share the operands that are the same in every row, repeated to fill a tile.
  const auto repeated_size = [&](Kind kind) {
    return kind == Kind::kScalar      ? kUnrolled * kLanes
           : kind == Kind::kPerColumn ? padded(tile_rows * columns)
                                      : 0;
  };
  Index size = 0, sums = 0;
  for (Index i = 0; i < loop.slot_count; ++i)
    size += repeated_size(loop.slots[i].kind), sums += loop.slots[i].kind == Kind::kColumnSum;
  const Buffer repeated(size), partial(tasks * sums * columns);
  const Buffer<Place> places(loop.slot_count);
  float* unused = repeated;
  for (Index i = 0; i < loop.slot_count; ++i) {
    const Slot slot = loop.slots[i];
    const bool is_own = slot.kind == Kind::kRegister || slot.kind == Kind::kColumnSum;
    places[i] = {is_own ? nullptr : slot.data, kUnrolled * kLanes};
    if (slot.kind == Kind::kScalar) {
      places[i] = {unused, 0};
      for (Index v = 0; v < kUnrolled; ++v) store(unused + v * kLanes, splat(*slot.data));
    } else if (slot.kind == Kind::kPerColumn) {
      places[i].at = unused;
      for (Index row = 0; row < tile_rows; ++row)
        std::memcpy(unused + row * columns, slot.data, columns * sizeof(float));
    }
    unused += repeated_size(slot.kind);
  }

  parallel_ranges(pool, loop.rows, length, [&](Index task, Index begin, Index end) {
    loop_over_rows(loop, places, tile_rows, begin, end, partial + task * sums * columns);
  });
  for (Index i = 0, sum = 0; i < loop.slot_count; ++i)
    if (loop.slots[i].kind == Kind::kColumnSum)
      add_parts(partial + sum++ * columns, tasks, sums * columns, columns, loop.slots[i].data);
}

}  // namespace
}  // namespace jaxreg
