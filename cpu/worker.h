// The thread that answers mailboxes. It runs `Backend::Moe` on the pool, as any
// other caller does.

#ifndef JAX_MOE_CPU_WORKER_H_
#define JAX_MOE_CPU_WORKER_H_

#include <cstddef>
#include <cstdint>

#include "common/mailbox.h"

namespace jax_moe::cpu {

// An `OpenMailbox`. The first call starts the worker.
Mailbox* NewMailbox(size_t bytes);

enum class Fault : int32_t { kNone, kFail, kSilence };

// For tests: what the worker does with requests from now on.
void InjectFault(Fault fault);

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_WORKER_H_
