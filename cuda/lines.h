// What offloaded layers keep between calls: their mailboxes and side streams.
// Neither is ever freed, as a graph may still refer to them.

#ifndef JAX_MOE_CUDA_LINES_H_
#define JAX_MOE_CUDA_LINES_H_

#include <cuda_runtime_api.h>

#include <cstddef>
#include <mutex>

#include "common/mailbox.h"

namespace jax_moe::gpu {

inline constexpr int kMaxLines = 256;  // For each device.

// Names the source of mailboxes, before any other call.
void ConnectWorker(OpenMailbox open);

// A mailbox that the current device can reach, for one call on `stream`.
//
// A call holds it, by a lock on the device, over several kernels. So no other
// user's kernels may come between those in a stream: direct launches take turns
// while a `Line` lives, and graphs, which any thread may launch at any time,
// have mailboxes of their own.
class Line {
 public:
  Line(cudaStream_t stream, size_t bytes);

  Mailbox* mailbox() const { return mailbox_; }
  int number() const { return number_; }  // Below kMaxLines.

 private:
  std::unique_lock<std::mutex> turn_;
  Mailbox* mailbox_;
  int number_;
};

// A second stream for the calling thread, and events to order it with a first.
// A capture takes the stream in until it ends, so threads cannot share one.
struct SideStream {
  static const SideStream& Get();

  cudaStream_t stream;
  cudaEvent_t filled[2], emptied[2];
};

// Whether the CPU and the current device can both read `data`.
bool IsPinned(const void* data);

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_LINES_H_
