// The compiler's own 128-bit vectors: SSE2, NEON or plain scalars.

#include "cpu/kernel/table.h"
#include "cpu/kernel/vector.h"
#include "cpu/kernels.h"

namespace jax_moe::cpu {
namespace {

struct Portable : GenericIsa<4> {};

}  // namespace

constinit const Kernels kPortableKernels = kKernelsFor<Portable>;

}  // namespace jax_moe::cpu
