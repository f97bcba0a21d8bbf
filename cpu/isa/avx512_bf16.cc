#include "cpu/isa/avx512.h"
#include "cpu/kernel/table.h"
#include "cpu/kernels.h"

namespace jax_moe::cpu {
namespace {

struct Avx512Bf16 : Avx512Bf16Vectors {};

}  // namespace

constinit const Kernels kAvx512Bf16Kernels = kKernelsFor<Avx512Bf16>;

}  // namespace jax_moe::cpu
