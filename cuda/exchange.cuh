// The GPU's side of a mailbox. Every thread of a grid calls each function: one
// kernel `Lock` and `Post`, and a later one `Await` and `Unlock`.

#ifndef JAX_MOE_CUDA_EXCHANGE_CUH_
#define JAX_MOE_CUDA_EXCHANGE_CUH_

#include <cstdint>
#include <cuda/atomic>

#include "common/mailbox.h"
#include "cuda/lines.h"

// PTX's system call behind `assert`, which NDEBUG hides.
extern "C" __device__ void __assertfail(const char* message, const char* file,
                                        unsigned line, const char* function,
                                        size_t char_size);

namespace jax_moe::gpu {

// A line's state in device memory. But for `posted`, it is zero between calls.
struct LineState {
  unsigned long long holder;
  uint32_t posted;
  uint32_t arrived;  // Blocks that have finished the present kernel.
  uint32_t wanted;   // Whether the worker has any slot.
};

static __device__ LineState line_states[kMaxLines];

struct Exchange {
  __device__ void Lock() const {
    if (threadIdx.x == 0) {
      WaitUntil([&] {
        const auto holder = atomicCAS(&state().holder, 0, caller);
        return holder == 0 || holder == caller;
      });
    }
    __syncthreads();
  }

  // Troubles the worker only if some thread says that it is `wanted`.
  __device__ void Post(bool wanted) const {
    wanted = __syncthreads_or(wanted);
    if (threadIdx.x != 0) return;
    if (wanted) OnDevice(state().wanted).store(1, cuda::memory_order_relaxed);
    if (gridDim.x > 1) {
      __threadfence_system();
      if (!IsLastBlock()) return;
      wanted = OnDevice(state().wanted).load();
    }
    if (wanted)
      Shared(mailbox->posted)
          .store(++state().posted, cuda::memory_order_release);
  }

  // Returns whether there is an answer to read.
  __device__ bool Await() const {
    if (!state().wanted) return false;
    if (threadIdx.x == 0) {
      const uint32_t posted = state().posted;
      uint64_t answer;
      WaitUntil([&] {
        answer = Shared(mailbox->answer).load(cuda::memory_order_acquire);
        return static_cast<uint32_t>(answer) == posted;
      });
      if (answer & Mailbox::kFailed) Fail(JAX_MOE_WORKER_FAILED);
    }
    __syncthreads();
    return true;
  }

  __device__ void Unlock() const {
    __syncthreads();
    if (threadIdx.x != 0 || (gridDim.x > 1 && !IsLastBlock())) return;
    state().wanted = 0;
    OnDevice(state().holder).store(0, cuda::memory_order_release);
  }

  Mailbox* mailbox;
  int line;
  unsigned long long caller;  // Differs between calls that may overlap.
  uint64_t patience;          // In nanoseconds.

 private:
  template <typename T>
  __device__ static cuda::atomic_ref<T, cuda::thread_scope_system> Shared(
      T& word) {
    return cuda::atomic_ref<T, cuda::thread_scope_system>(word);
  }

  template <typename T>
  __device__ static cuda::atomic_ref<T, cuda::thread_scope_device> OnDevice(
      T& word) {
    return cuda::atomic_ref<T, cuda::thread_scope_device>(word);
  }

  // A kernel has no other way to fail its stream.
  __device__ static void Fail(const char* message) {
    __assertfail(message, __FILE__, __LINE__, "jax_moe", sizeof(char));
  }

  __device__ static uint64_t Nanoseconds() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
  }

  __device__ LineState& state() const { return line_states[line]; }

  __device__ bool IsLastBlock() const {
    if (OnDevice(state().arrived).fetch_add(1) + 1 < gridDim.x) return false;
    state().arrived = 0;
    return true;
  }

  template <typename Condition>
  __device__ void WaitUntil(Condition condition) const {
    const uint64_t start = Nanoseconds();
    while (!condition()) {
      if (Nanoseconds() - start > patience) Fail(JAX_MOE_WORKER_SILENT);
    }
  }
};

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_EXCHANGE_CUH_
