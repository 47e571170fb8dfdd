// Compiled once for each instruction set, which JAXREG_ISA names.
#include "kernels.h"

#include "conv_direct.h"
#include "conv_patches.h"
#include "conv_winograd.h"
#include "dense.h"
#include "dropout.h"
#include "loop.h"
#include "norm_columns.h"
#include "norm_rows.h"
#include "rows.h"
#include "stacks.h"

namespace jaxreg {
namespace {

bool is_rows(const Norm& n) { return n.positions == 1 && n.groups == 1; }

void norm(Pool pool, const Norm& n, const NormOutputs& out) {
  if (is_rows(n))
    return (n.bfloat16 ? normalize_rows<Bfloat16> : normalize_rows<float>)(pool, n, out);
  (n.bfloat16 ? normalize_columns<Bfloat16> : normalize_columns<float>)(pool, n, out);
}

void norm_grad(Pool pool, const Norm& n, const NormGradients& grads) {
  if (is_rows(n))
    return (n.bfloat16 ? normalize_rows_grad<Bfloat16> : normalize_rows_grad<float>)(pool, n,
                                                                                     grads);
  (n.bfloat16 ? normalize_columns_grad<Bfloat16> : normalize_columns_grad<float>)(pool, n, grads);
}

void dropout(Pool pool, const Dropout& op) {
  if (op.bits == 16) return (op.bfloat16 ? drop<Bfloat16, 4> : drop<float, 4>)(pool, op);
  (op.bfloat16 ? drop<Bfloat16, 1> : drop<float, 1>)(pool, op);
}

bool is_direct(const Conv& c) {
  return c.height.window == 3 && c.width.window == 3 && c.height.stride * c.width.stride == 1;
}

void conv(Pool pool, const Conv& c, const float* x, const float* w, float* y) {
  (c.winograd     ? convolve_winograd
   : is_direct(c) ? convolve_direct
                  : convolve_patches)(pool, c, x, w, y);
}

void weight_grad(Pool pool, const Conv& c, const float* x, const float* dy, float* dw) {
  (c.winograd     ? weight_grad_winograd
   : is_direct(c) ? weight_grad_direct
                  : weight_grad_patches)(pool, c, x, dy, dw);
}

}  // namespace

const Kernels JAXREG_ISA = {norm,        norm_grad, dropout,  conv,      input_grad_patches,
                            weight_grad, dense,     run_loop, take_rows, write_slice};

}  // namespace jaxreg
