// Gathers the kept rows of a batch, or puts them back.
#pragma once

#include "simd.h"

namespace jaxreg {
namespace {

void take_rows(Pool pool, const Rows& rows, const char* from, char* to) {
  const Index bytes = rows.bytes;
  parallel_ranges(pool, rows.count, ceil_div(1 << 17, bytes), [&](Index, Index row, Index end) {
    for (; row < end; ++row) {
      const Index source = rows.index[row];
      if (0 <= source && source < rows.available)
        std::memcpy(to + row * bytes, from + source * bytes, bytes);
      else
        std::memset(to + row * bytes, 0, bytes);
    }
  });
}

}  // namespace
}  // namespace jaxreg
