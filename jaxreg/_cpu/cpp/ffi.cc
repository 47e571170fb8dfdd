// XLA's entry points. The Python beside this folder has checked every shape and dtype.
#include "xla/ffi/api/ffi.h"

#include <vector>

#include "kernels.h"
#include "threads.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace ffi = xla::ffi;
using namespace jaxreg;

#define EXPORT extern "C" __attribute__((visibility("default")))

// The widest instruction set that this processor has: 0 is the baseline, 1 AVX2 and 2 AVX-512.
EXPORT int jaxreg_widest_isa() {
#ifdef JAXREG_X86
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                 __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")
             ? 2
             : 1;
#else
  return 0;
#endif
}

namespace {

struct Call {
  Pool pool;
  const Kernels& kernels;
  ffi::RemainingArgs args;
  ffi::RemainingRets results;
  ffi::Dictionary attributes;

  ffi::AnyBuffer arg(size_t i) const { return *args.get<ffi::AnyBuffer>(i); }
  ffi::AnyBuffer result(size_t i) const { return **results.get<ffi::AnyBuffer>(i); }

  // Null for an optional array that is absent.
  template <class T = void>
  const T* in(size_t i) const {
    return i < args.size() ? static_cast<const T*>(arg(i).untyped_data()) : nullptr;
  }
  template <class T = void>
  T* out(size_t i) const {
    return i < results.size() ? static_cast<T*>(result(i).untyped_data()) : nullptr;
  }
  template <class T = Index>
  T get(const char* name) const {
    return *attributes.get<T>(name);
  }
};

// The arguments from `first` on are x, scale, bias and perhaps an addend.
Norm read_norm(const Call& call, size_t first) {
  auto shape = call.arg(first).dimensions();
  return {shape[0],
          shape[1],
          shape[2],
          call.get("groups"),
          call.get<float>("epsilon"),
          call.get<bool>("centre"),
          call.get<bool>("relu"),
          call.arg(first).element_type() == ffi::BF16,
          call.in(first),
          call.in(first + 3),
          call.in<float>(first + 1),
          call.in<float>(first + 2)};
}

void norm(const Call& call) {
  call.kernels.norm(call.pool, read_norm(call, 0),
                    {call.out(0), call.out<float>(1), call.out<float>(2)});
}

void norm_grad(const Call& call) {
  call.kernels.norm_grad(
      call.pool, read_norm(call, 1),
      {call.in(0), call.out(0), call.out(3), call.out<float>(1), call.out<float>(2)});
}

void dropout(const Call& call) {
  const auto* key = call.in<std::uint32_t>(1);
  call.kernels.dropout(call.pool, {Index(call.arg(0).element_count()),
                                   call.get("bits"),
                                   {key[0], key[1]},
                                   *call.in<std::uint32_t>(2),
                                   *call.in<float>(3),
                                   call.arg(0).element_type() == ffi::BF16,
                                   call.in(0),
                                   call.out(0),
                                   call.out<std::uint8_t>(1)});
}

void convolve(const Call& call, ConvKernel kernel, ffi::AnyBuffer x_like, ffi::AnyBuffer w_like,
              ffi::AnyBuffer y_like) {
  auto x = x_like.dimensions(), w = w_like.dimensions(), y = y_like.dimensions();
  auto strides = call.get<ffi::Span<const Index>>("strides");
  auto padding = call.get<ffi::Span<const Index>>("padding");
  auto extent = [&](int i) { return Extent{x[i + 1], w[i], y[i + 1], strides[i], padding[i]}; };
  kernel(call.pool, {x[0], w[2], w[3], extent(0), extent(1), call.get<bool>("winograd")},
         call.in<float>(0), call.in<float>(1), call.out<float>(0));
}

void conv(const Call& call) {
  convolve(call, call.kernels.conv, call.arg(0), call.arg(1), call.result(0));
}

void conv_input_grad(const Call& call) {
  convolve(call, call.kernels.conv_input_grad, call.result(0), call.arg(1), call.arg(0));
}

void conv_weight_grad(const Call& call) {
  convolve(call, call.kernels.conv_weight_grad, call.arg(0), call.result(0), call.arg(1));
}

// The attributes give the layout of each array.
void dense(const Call& call) {
  const Index rows = call.get("rows"), columns = call.get("columns");
  const Index batch = call.result(0).element_count() / (rows * columns);
  const auto lines = call.get<ffi::Span<const Index>>("lines");
  const auto numbers = call.get<ffi::Span<const Index>>("axes");
  std::vector<BatchAxis> axes;
  for (size_t i = 0; i < numbers.size(); i += 4)
    axes.push_back({numbers[i], {numbers[i + 1], numbers[i + 2], numbers[i + 3]}});
  call.kernels.dense(call.pool,
                     {batch,
                      rows,
                      call.get("depth"),
                      columns,
                      call.get<bool>("transposed_a"),
                      call.get<bool>("transposed_b"),
                      {lines[0], lines[1], lines[2]},
                      axes.data(),
                      Index(axes.size())},
                     call.in<float>(0), call.in<float>(1), call.out<float>(0));
}

// The slots are the arguments, then the results, and then the registers.
void loop(const Call& call) {
  std::vector<Slot> slots;
  for (Index kind : call.get<ffi::Span<const Index>>("kinds")) {
    const size_t i = slots.size(), arguments = call.args.size();
    slots.push_back({Kind(kind), i < arguments ? const_cast<float*>(call.in<float>(i))
                                               : call.out<float>(i - arguments)});
  }
  const auto n = call.get<ffi::Span<const Index>>("code");
  std::vector<Instruction> code;
  for (size_t i = 0; i < n.size(); i += 6)
    code.push_back({n[i], n[i + 1], n[i + 2], n[i + 3], n[i + 4], n[i + 5]});
  call.kernels.loop(call.pool, {call.get("rows"), call.get("columns"), slots.data(),
                                Index(slots.size()), code.data(), Index(code.size())});
}

void take_rows(const Call& call) {
  const Index count = call.result(0).dimensions()[0], available = call.arg(0).dimensions()[0];
  const Index bytes = call.result(0).size_bytes() / count;
  call.kernels.take_rows(call.pool, {count, available, bytes, call.in<std::int32_t>(1)},
                         call.in<char>(0), call.out<char>(0));
}

// The argument says which slices will be written. The others get zeros.
void new_stacks(const Call& call) {
  const Index length = call.arg(0).element_count();
  for (size_t stack = 0; stack < call.results.size(); ++stack) {
    const Index bytes = call.result(stack).size_bytes() / length;
    for (Index i = 0; i < length; ++i)
      if (!call.in<bool>(0)[i])
        call.kernels.write_slice(call.pool, nullptr, bytes, call.out<char>(stack) + i * bytes);
  }
}

// The arguments are a stack, which is also the result, a slice and its index.
void put(const Call& call) {
  const Index bytes = call.arg(1).size_bytes(), index = *call.in<std::int32_t>(2);
  call.kernels.write_slice(call.pool, call.in<char>(1), bytes, call.out<char>(0) + index * bytes);
}

// A program may have been compiled on a machine with wider vectors.
const Kernels& kernels_for([[maybe_unused]] Index isa) {
#ifdef JAXREG_X86
  isa = std::min<Index>(isa, jaxreg_widest_isa());
  if (isa > 0) return isa == 2 ? avx512 : avx2;
#endif
  return baseline;
}

// XLA maps its buffers afresh at each call, and a fault for every 4 kB costs more than the write.
// They lie side by side in one mapping, and a huge page is lost once any part of it is touched. So
// the advice reaches past a result, to the neighbours that XLA's own loops will write.
void advise_huge_pages([[maybe_unused]] ffi::AnyBuffer result) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kPage = 2 << 20;
  const std::uintptr_t data = std::uintptr_t(result.untyped_data()), size = result.size_bytes();
  if (size < kPage / 4) return;
  const std::uintptr_t reach = std::min({16 * size, 8 * kPage, data});
  const std::uintptr_t begin = (data - reach) & -kPage, end = (data + size + reach) & -kPage;
  madvise((void*)begin, end - begin, MADV_HUGEPAGE);
#endif
}

template <void (*kRun)(const Call&)>
ffi::Error handle(ffi::ThreadPool threads, ffi::RemainingArgs args, ffi::RemainingRets results,
                  ffi::Dictionary attributes) try {
  const Kernels& kernels = kernels_for(*attributes.get<Index>("isa"));
  for (size_t i = 0; i < results.size(); ++i) advise_huge_pages(**results.get<ffi::AnyBuffer>(i));
  kRun({{run_on_pool, &threads, std::max<Index>(1, threads.num_threads())},
        kernels,
        args,
        results,
        attributes});
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "A jaxreg kernel ran out of memory.");
}

}  // namespace

#define HANDLER(name)                                      \
  EXPORT XLA_FFI_Error* jaxreg_##name(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                           \
      jaxreg_##name, handle<name>,                         \
      ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs())

HANDLER(norm);
HANDLER(norm_grad);
HANDLER(dropout);
HANDLER(conv);
HANDLER(conv_input_grad);
HANDLER(conv_weight_grad);
HANDLER(dense);
HANDLER(loop);
HANDLER(take_rows);
HANDLER(new_stacks);
HANDLER(put);
