// Large or batched matrix products, in blocks that stay in cache.
#pragma once

#include "matmul.h"

namespace jaxreg {
namespace {

// Each round interleaves the first half of the vectors with the second.
INLINE inline void transpose(Vec (&v)[kLanes]) {
  UNROLLED for (int round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
    UNROLLED for (int i = 0; i < kLanes; ++i) zipped[i] =
        i % 2 ? zip<kLanes / 2>(v[i / 2], v[(i + kLanes) / 2])
              : zip<0>(v[i / 2], v[(i + kLanes) / 2]);
    UNROLLED for (int i = 0; i < kLanes; ++i) v[i] = zipped[i];
  }
}

// Copies `width` columns of b into rows of whole vectors. Those go on to a whole number of squares.
inline void pack_strip(const Dense& d, const float* b, Index depth, Index width, float* to) {
  const Index stride = padded(width);
  each_vector(0, depth, [&](Index k, Index count) INLINE {
    each_vector(0, width, [&](Index column, Index n) INLINE {
      Vec square[kLanes];
      if (d.transposed_b) {
        UNROLLED for (int i = 0; i < kLanes; ++i) square[i] =
            i < n ? load(b + (column + i) * d.lines.b + k, count) : Vec{};
        transpose(square);
      } else {
        UNROLLED for (int i = 0; i < kLanes; ++i) square[i] =
            i < count ? load(b + (k + i) * d.lines.b + column, n) : Vec{};
      }
      UNROLLED for (int i = 0; i < kLanes; ++i) store(to + (k + i) * stride + column, square[i]);
    });
  });
}

constexpr Index kBlockDepth = 256, kBlockColumns = kLanes == 16 ? 768 : 384;  // b's, for L2
constexpr Index kBlockRows = 192, kTileRows = 12, kSmallTileRows = 48;

// A block of c from the matching rows of a and columns of b.
// `following` is how far the next product of the batch lies from this one.
void dense_block(const Dense& d, Index rows, Index columns, const float* a, const float* b,
                 float* c, Strides following) {
  const Strides lines = d.lines;
  const Index most =
      d.transposed_a ? kBlockDepth / 2 : kBlockDepth;  // The next block is in L2 too.
  const Index length = padded(ceil_div(d.depth, ceil_div(d.depth, most)));
  const Index height = min(rows, kBlockRows), a_stride = padded(height) | kLanes;
  const Buffer strips(length * padded(columns)), edge(kSmallTileRows * kStrip);
  const Buffer packed_a(d.transposed_a ? length * a_stride : 0);
  for (Index k = 0; k < d.depth; k += length) {
    const Index depth = min(length, d.depth - k);
    for (Index column = 0; column < columns; column += kStrip)
      pack_strip(d, b + (d.transposed_b ? column * lines.b + k : k * lines.b + column), depth,
                 min(kStrip, columns - column), strips + column * length);
    // With a transposed, the long side is usually the depth, and otherwise the rows.
    const Index later = k + length, more = min(length, d.depth - later);
    Upcoming next{{a + later * lines.a, rows, more, lines.a},
                  {b + later * lines.b, columns, d.transposed_b ? 0 : more, lines.b}};
    // A batch of small products looks ahead to the next one instead.
    const bool is_small = d.batch > 1 && more <= 0 && rows <= kBlockRows;
    if (is_small)
      next = {d.transposed_a ? Ahead(a + following.a, rows, d.depth, lines.a)
                             : Ahead(a + following.a, d.depth, rows, lines.a),
              d.transposed_b ? Ahead(b + following.b, d.depth, columns, lines.b)
                             : Ahead(b + following.b, columns, d.depth, lines.b)};
    const Index tile_rows = is_small ? kSmallTileRows : kTileRows;
    for (Index row = 0; row < rows; row += tile_rows) {
      const Index count = min(tile_rows, rows - row);
      Matmul m{count, depth, 0, a + row * lines.a + k, lines.a, 1, nullptr, nullptr};
      if (d.transposed_a) {
        for (Index i = 0; row % height == 0 && i < depth; ++i)
          std::memcpy(packed_a + i * a_stride, a + (k + i) * lines.a + row,
                      min(height, rows - row) * sizeof(float));
        m.a = packed_a + row % height, m.a_row_stride = 1, m.a_depth_stride = a_stride;
      } else if (!is_small) {
        next = {{m.a + count * lines.a, depth, kTileRows, lines.a},
                {c + (row + count) * lines.c, columns, kTileRows, lines.c}};
      }
      for (Index column = 0; column < columns; column += kStrip) {
        const Index width = min(kStrip, columns - column);
        float* to = c + row * lines.c + column;
        m.columns = padded(width), m.b = strips + column * length;
        if (m.columns == width) {
          m.c = to, m.c_stride = lines.c, m.accumulate = k > 0;
          multiply(m, next);
          continue;
        }
        m.c = edge, m.c_stride = kStrip, m.accumulate = false;
        multiply(m, next);
        for (Index i = 0; i < count; ++i, to += lines.c)
          for (Index j = 0; j < width; ++j) to[j] = edge[i * kStrip + j] + (k > 0 ? to[j] : 0);
      }
    }
  }
}

// Where that product of the batch begins.
inline Strides start_of(const Dense& d, Index product) {
  Strides start{};
  for (Index i = d.axis_count - 1; i >= 0; product /= d.axes[i--].size) {
    const Index place = product % d.axes[i].size;
    const Strides strides = d.axes[i].strides;
    start.a += place * strides.a, start.b += place * strides.b, start.c += place * strides.c;
  }
  return start;
}

// Halves the longer side of a block until every thread has some. That changes no sum.
void dense(Pool pool, const Dense& d, const float* a, const float* b, float* c) {
  Index down = 1, across = ceil_div(d.columns, kBlockColumns);
  // With a transposed, each block copies from both operands, so the blocks are as few as can be.
  while (d.batch * down * across < (d.transposed_a ? 1 : 2) * pool.size)
    (d.rows / down >= d.columns / across ? down : across) *= 2;
  const Index height = ceil_div(d.rows, down * kTileRows) * kTileRows;
  const Index width = ceil_div(d.columns, across * kStrip) * kStrip;
  down = ceil_div(d.rows, height), across = ceil_div(d.columns, width);
  const Index tasks = d.batch * down * across;
  parallel_ranges(pool, tasks, ceil_div(tasks, 8 * pool.size), [&](Index, Index task, Index end) {
    for (; task < end; ++task) {
      const Index i = task / (down * across);
      const Index row = task / across % down * height, column = task % across * width;
      const Strides start = start_of(d, i), next = start_of(d, i + 1);
      dense_block(d, min(height, d.rows - row), min(width, d.columns - column),
                  a + start.a + row * (d.transposed_a ? 1 : d.lines.a),
                  b + start.b + column * (d.transposed_b ? d.lines.b : 1),
                  c + start.c + row * d.lines.c + column,
                  {next.a - start.a, next.b - start.b, next.c - start.c});
    }
  });
}

}  // namespace
}  // namespace jaxreg
