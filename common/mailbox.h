// How a device hands experts to the CPU's worker while it runs. Host code is
// not rerun when a CUDA graph replays, so a request is wholly in the mailbox.

#ifndef JAX_MOE_COMMON_MAILBOX_H_
#define JAX_MOE_COMMON_MAILBOX_H_

#include <cstddef>
#include <cstdint>

#include "common/arena.h"
#include "common/problem.h"

namespace jax_moe {

// One call at a time writes the request and its arrays, and then adds one to
// `posted`. The worker writes y, and then sets `answer` to `posted`, perhaps
// with `kFailed`. No cache line is written by both sides.
struct Mailbox {
  static constexpr uint64_t kFailed = uint64_t{1} << 32;

  alignas(128) uint32_t posted;
  alignas(128) uint64_t answer;
  alignas(128) MoeProblem request;  // Of one layer, with no offset.
  alignas(128) size_t bytes;        // Of this and the arrays that follow it.
};

// The arrays that follow a mailbox; with none, it only measures them.
struct Letter {
  Letter(const MoeShape& shape, Mailbox* mailbox) {
    const int64_t size = SizeOf(shape.dtype);
    Arena arena(mailbox ? mailbox + 1 : nullptr);
    layer = arena.Take<int32_t>(1);
    ids = arena.Take<int32_t>(shape.tokens * shape.top_k);
    weights = arena.Take<float>(shape.tokens * shape.top_k);
    x = arena.Take<std::byte>(shape.tokens * shape.hidden * size);
    y = arena.Take<std::byte>(shape.tokens * shape.output * size);
    bytes = sizeof(Mailbox) + arena.bytes();
  }

  // `problem`'s experts, applied to these arrays.
  MoeProblem Request(MoeProblem problem) const {
    problem.expert_offset = nullptr;
    problem.layer = layer;
    problem.ids = ids;
    problem.weights = weights;
    problem.x = x;
    problem.y = y;
    return problem;
  }

  int32_t* layer;
  int32_t* ids;
  float* weights;
  void* x;
  void* y;
  size_t bytes;  // That a mailbox needs.
};

// The errors that end a wait.
#define JAX_MOE_WORKER_FAILED \
  "the CPU failed to compute offloaded experts; its reason is on stderr"
#define JAX_MOE_WORKER_SILENT \
  "the CPU's worker for offloaded experts did not answer in time"

// Gives a mailbox of at least `bytes`, in whole pages, which the worker serves
// until the process ends.
using OpenMailbox = Mailbox* (*)(size_t bytes);

}  // namespace jax_moe

#endif  // JAX_MOE_COMMON_MAILBOX_H_
