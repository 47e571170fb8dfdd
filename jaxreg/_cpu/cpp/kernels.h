// What the FFI handlers (ffi.cc) ask of the kernels (kernels.cc). All arrays are row-major.
#pragma once

#include <cstdint>

namespace jaxreg {

using Index = std::int64_t;

// Runs task(closure, i) for each i below count, on any threads, and returns when all are done.
// Kernels split their sums by shape alone and add the parts in order, so that neither the
// timing nor the number of threads changes a result.
struct Pool {
  void (*run)(void* threads, Index count, void (*task)(const void*, Index), const void* closure);
  void* threads;
  Index size;
};

// y = relu?(scale * normalised(x) + bias + addend?), for x of shape (samples, positions, channels).
// Statistics cover the positions and one group of channels of one sample.
struct Norm {
  Index samples, positions, channels, groups;
  float epsilon;
  bool centre, relu, bfloat16;
  const void *x, *addend;
  const float *scale, *bias;
};

struct NormOutputs {
  void* y;
  float *mean, *var;  // (samples, groups), or null
};

struct NormGradients {
  const void* dy;
  void *dx, *daddend;  // daddend is set only with both an addend and a ReLU
  float *dscale, *dbias;
};

// y = x * factor where an element's draw is below threshold, and 0 elsewhere. The draw is the top
// 23 of its 32 bits, or all of its 16.
struct Dropout {
  Index size, bits;
  std::uint32_t key[2], threshold;
  float factor;
  bool bfloat16;
  const void* x;
  void* y;
  std::uint8_t* keep;
};

// Sizes along the height or the width. Output i reads the input from i * stride - padding on.
struct Extent {
  Index input, window, output, stride, padding;
};

// x is (batch, height, width, inputs), w is (height, width, inputs, outputs), and y is like x.
struct Conv {
  Index batch, inputs, outputs;
  Extent height, width;
  bool winograd;
};

// How far apart things lie in a, b and c.
struct Strides {
  Index a, b, c;
};

struct BatchAxis {
  Index size;
  Strides strides;
};

// c (rows, columns) = a (rows, depth) @ b (depth, columns), for each of a batch. Either operand may
// be stored transposed. `lines` has the stride of the side that is not contiguous.
struct Dense {
  Index batch, rows, depth, columns;
  bool transposed_a, transposed_b;
  Strides lines;
  const BatchAxis* axes;
  Index axis_count;
};

// These two follow the order in _cpu/loop.py.
enum class Op : Index {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMaximum,
  kNegate,
  kSqrt,
  kExp,
  kTanh,
  kEqual,
  kLess,
  kAtMost,
  kSelect,
  kSpread,
  kRowSum,
  kRowMax
};
enum class Kind : Index { kFull, kPerRow, kPerColumn, kScalar, kColumnSum, kRegister };

// An operand, a result or a register of a loop.
struct Slot {
  Kind kind;
  float* data;
};

// to = op(a, b, c), by the numbers of their slots, on each element or once for each row.
struct Instruction {
  Index op, is_per_row, to, a, b, c;
};

struct Loop {
  Index rows, columns;
  const Slot* slots;
  Index slot_count;
  const Instruction* code;
  Index code_size;
};

// Row i of the result is row index[i] of `available`, or zeros if there is no such row.
struct Rows {
  Index count, available, bytes;
  const std::int32_t* index;
};

using ConvKernel = void (*)(Pool, const Conv&, const float*, const float*, float*);

struct Kernels {
  void (*norm)(Pool, const Norm&, const NormOutputs&);
  void (*norm_grad)(Pool, const Norm&, const NormGradients&);
  void (*dropout)(Pool, const Dropout&);
  ConvKernel conv;              // x, w -> y
  ConvKernel conv_input_grad;   // dy, w -> dx
  ConvKernel conv_weight_grad;  // x, dy -> dw
  void (*dense)(Pool, const Dense&, const float* a, const float* b, float* c);
  void (*loop)(Pool, const Loop&);
  void (*take_rows)(Pool, const Rows&, const char* from, char* to);
  void (*write_slice)(Pool, const char* from, Index bytes, char* to);
};

extern const Kernels baseline, avx2, avx512;

}  // namespace jaxreg
