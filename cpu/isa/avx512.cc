#include "cpu/isa/avx512.h"

#include "cpu/kernel/table.h"
#include "cpu/kernels.h"

namespace jax_moe::cpu {
namespace {

struct Avx512 : Avx512Vectors {};

}  // namespace

constinit const Kernels kAvx512Kernels = kKernelsFor<Avx512>;

}  // namespace jax_moe::cpu
