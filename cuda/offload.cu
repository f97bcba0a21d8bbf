// An offloaded layer: post the CPU's share, compute the hot experts, stream
// others through two staging buffers, and then collect and add.
//
// Kernels do every copy. What to copy is data on the device, which a copy
// engine could not be told in a graph.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include "common/arena.h"
#include "common/mailbox.h"
#include "common/offload.h"
#include "cuda/backend.h"
#include "cuda/elements.cuh"
#include "cuda/exchange.cuh"
#include "cuda/launch.cuh"
#include "cuda/lines.h"
#include "cuda/offload.h"

namespace jax_moe::gpu {
namespace {

constexpr int kThreads = 512;
// Enough to fill the link, and few enough to leave the card to the GEMMs.
constexpr int kLinkBlocks = 16;
constexpr int kPacksInFlight = 4;  // A thread's.

__device__ int64_t GridThread() { return blockIdx.x * kThreads + threadIdx.x; }
__device__ int GridThreads() { return gridDim.x * kThreads; }

int BlocksFor(int64_t bytes, int most) {
  return std::min<int64_t>(
      CeilDiv(bytes, kThreads * kPacksInFlight * kPackBytes), most);
}

template <typename Word>
__device__ void CopyWords(void* target, const void* source, int64_t count) {
  const int step = GridThreads();
  for (int64_t at = GridThread(); at < count; at += kPacksInFlight * step) {
    Word words[kPacksInFlight];
#pragma unroll
    for (int i = 0; i < kPacksInFlight; ++i) {
      if (at + i * step < count)
        words[i] = static_cast<const Word*>(source)[at + i * step];
    }
#pragma unroll
    for (int i = 0; i < kPacksInFlight; ++i) {
      if (at + i * step < count)
        static_cast<Word*>(target)[at + i * step] = words[i];
    }
  }
}

// By the whole grid, in the widest words that the addresses and size allow.
__device__ void Copy(void* target, const void* source, int64_t bytes) {
  const auto bits = reinterpret_cast<uintptr_t>(target) |
                    reinterpret_cast<uintptr_t>(source) | bytes;
  if (bits % 16 == 0) return CopyWords<uint4>(target, source, bytes / 16);
  if (bits % 4 == 0) return CopyWords<uint32_t>(target, source, bytes / 4);
  CopyWords<uint8_t>(target, source, bytes);
}

// One block.
__global__ void __launch_bounds__(kThreads)
    RankExperts(const __grid_constant__ OffloadProblem problem,
                const OffloadScratch scratch) {
  extern __shared__ int32_t rows[];
  const MoeShape& shape = problem.all.shape;
  for (int i = threadIdx.x; i < shape.experts; i += kThreads) rows[i] = 0;
  for (int i = threadIdx.x; i < problem.chunks.experts(); i += kThreads)
    scratch.ClearRank(problem.chunks, i);
  __syncthreads();
  const Placement placement(problem);
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < shape.tokens * shape.top_k; i += kThreads) {
    const int cold = placement.Find(problem.all.ids[i], nullptr).cold;
    if (cold >= 0) atomicAdd(rows + cold, 1);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < shape.experts; i += kThreads)
    scratch.Rank(problem, rows, i);
}

__global__ void __launch_bounds__(kThreads)
    Post(const __grid_constant__ OffloadProblem problem,
         const __grid_constant__ MoeProblem request,
         const OffloadScratch scratch, const Letter letter,
         const Exchange exchange) {
  const MoeProblem& all = problem.all;
  const MoeShape& shape = all.shape;
  const Placement placement(problem);
  exchange.Lock();
  Copy(letter.x, all.x, shape.tokens * shape.hidden * SizeOf(shape.dtype));
  CopyWords<uint32_t>(&exchange.mailbox->request, &request,
                      sizeof(request) / 4);
  if (GridThread() == 0) *letter.layer = all.layer ? *all.layer : 0;
  // From the last thread down: with one token, these have nothing to copy.
  bool any = false;
  for (int64_t slot = GridThreads() - 1 - GridThread();
       slot < shape.tokens * shape.top_k; slot += GridThreads()) {
    any |= scratch.Send(all, placement, slot, letter);
  }
  exchange.Post(any);
}

__global__ void __launch_bounds__(kThreads)
    Fill(const __grid_constant__ Staging staging, const int32_t* matrices) {
  for (int i = 0; i < staging.problem.shape.experts && matrices[i] >= 0; ++i) {
    for (int array = 0; array < staging.count; ++array) {
      const auto& [source, target, bytes] = staging.arrays[array];
      Copy(target + i * bytes, source + matrices[i] * bytes, bytes);
    }
  }
}

// Adds a chunk's or the hot experts' part to the sums, or starts them with it.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    Accumulate(float* sums, const T* part, int64_t count, bool first,
               const int32_t* matrices) {
  if (!first && matrices[0] < 0) return;
#pragma unroll 4
  for (int64_t at = GridThread(); at < count; at += GridThreads())
    sums[at] = (first ? 0.f : sums[at]) + static_cast<float>(part[at]);
}

// y = the device's part, which may be null, plus the worker's.
template <typename T, typename Part>
__global__ void __launch_bounds__(kThreads)
    Collect(T* y, const Part* part, const T* answer, int64_t count,
            const Exchange exchange) {
  constexpr int kSize = Pack<T>::kSize;
  const bool answered = exchange.Await();
  const int64_t step = GridThreads() * kSize;
  for (int64_t first = GridThread() * kSize; first < count;
       first += kPacksInFlight * step) {
    Pack<T> packs[kPacksInFlight];
#pragma unroll
    for (int i = 0; i < kPacksInFlight; ++i) {
      // The answer is padded to whole packs. No cache may supply it.
      const int64_t at = first + i * step;
      reinterpret_cast<uint4&>(packs[i]) =
          answered && at < count
              ? __ldcv(reinterpret_cast<const uint4*>(answer + at))
              : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kPacksInFlight; ++i) {
      const int64_t at = first + i * step;
      if (at >= count) break;
      const int size = min(count - at, int64_t{kSize});
      float sums[kSize];
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        sums[j] = static_cast<float>(packs[i].values[j]) +
                  (part && j < size ? static_cast<float>(part[at + j]) : 0.f);
      }
      Pack<T>::Round(sums).Store(y + at, size);
    }
  }
  exchange.Unlock();
}

template <auto kKernel, typename... Arguments>
void Launch(cudaStream_t stream, int64_t blocks,
            const Arguments&... arguments) {
  Chain(stream).Launch<kKernel>({blocks, kThreads}, arguments...);
}

void Record(cudaEvent_t event, cudaStream_t stream) {
  Check(cudaEventRecord(event, stream), "recording an event");
}

void Wait(cudaStream_t stream, cudaEvent_t event) {
  Check(cudaStreamWaitEvent(stream, event), "waiting for an event");
}

template <typename T>
class Layer {
 public:
  Layer(cudaStream_t stream, const OffloadProblem& problem, void* memory,
        void* moe_scratch)
      : stream_(stream),
        problem_(problem),
        shape_(problem.all.shape),
        moe_scratch_(moe_scratch),
        arena_(memory),
        scratch_(shape_, problem.chunks, arena_),
        stagings_{Staging(problem, arena_), Staging(problem, arena_)},
        line_(stream, Letter(shape_, nullptr).bytes),
        letter_(shape_, line_.mailbox()),
        exchange_{.mailbox = line_.mailbox(),
                  .line = line_.number(),
                  .caller = reinterpret_cast<uintptr_t>(memory),
                  .patience = static_cast<uint64_t>(problem.patience * 1e9)} {}

  void Run() {
    for (int i = 0; i < stagings_[0].count; ++i) {
      if (!IsPinned(stagings_[0].arrays[i].source)) {
        throw std::invalid_argument(
            "offloaded experts have left pinned host memory: pass them to the"
            " jitted function as an argument, whole");
      }
    }
    if (streams()) StartStream();
    Launch<Post>(
        stream_,
        BlocksFor(shape_.tokens * shape_.hidden * sizeof(T), kLinkBlocks),
        problem_, letter_.Request(problem_.all), scratch_, letter_, exchange_);
    // Even after a failure, the worker and the copies must end before XLA frees
    // anything.
    try {
      Compute();
    } catch (...) {
      Finish(static_cast<const T*>(nullptr));
      for (int chunk = 0; chunk < std::min(2, problem_.chunks.count); ++chunk)
        Wait(stream_, SideStream::Get().filled[chunk]);
      throw;
    }
    if (streams()) return Finish(scratch_.sums);
    Finish(problem_.hot_index ? part() : nullptr);
  }

 private:
  bool streams() const { return problem_.chunks.count > 0; }
  int64_t outputs() const { return shape_.tokens * shape_.output; }
  const T* part() const { return static_cast<const T*>(problem_.hot.y); }

  const int32_t* MatricesOf(int chunk) const {
    return scratch_.matrices + chunk * problem_.chunks.size;
  }

  void StartStream() {
    Chain(stream_).Launch<RankExperts>({1, kThreads, shape_.experts * 4},
                                       problem_, scratch_);
    for (int chunk = 0; chunk < 2; ++chunk) Refill(chunk);
  }

  // Copies a chunk once the work enqueued so far has ended.
  void Refill(int chunk) {
    if (chunk >= problem_.chunks.count) return;
    const SideStream& side = SideStream::Get();
    Record(side.emptied[chunk % 2], stream_);
    Wait(side.stream, side.emptied[chunk % 2]);
    Launch<Fill>(side.stream, kLinkBlocks, stagings_[chunk % 2],
                 MatricesOf(chunk));
    Record(side.filled[chunk % 2], side.stream);
  }

  void Compute() {
    const bool has_hot = problem_.hot_index;
    if (has_hot) Backend::Moe(stream_, scratch_.Hot(problem_), moe_scratch_);
    if (has_hot && streams()) Add(true, nullptr);
    for (int chunk = 0; chunk < problem_.chunks.count; ++chunk) {
      Wait(stream_, SideStream::Get().filled[chunk % 2]);
      Backend::Moe(stream_, scratch_.Streamed(stagings_[chunk % 2], chunk),
                   moe_scratch_);
      Refill(chunk + 2);
      Add(chunk == 0 && !has_hot, MatricesOf(chunk));
    }
  }

  void Add(bool first, const int32_t* matrices) {
    const int64_t blocks = std::min<int64_t>(CeilDiv(outputs(), kThreads),
                                             4 * CurrentDevice().sms);
    Launch<Accumulate<T>>(stream_, blocks, scratch_.sums, part(), outputs(),
                          first, matrices);
  }

  template <typename Part>
  void Finish(const Part* part) {
    Launch<Collect<T, Part>>(
        stream_, BlocksFor(outputs() * sizeof(T), CurrentDevice().sms),
        static_cast<T*>(problem_.all.y), part, static_cast<const T*>(letter_.y),
        outputs(), exchange_);
  }

  const cudaStream_t stream_;
  const OffloadProblem& problem_;
  const MoeShape& shape_;
  void* const moe_scratch_;
  Arena arena_;
  const OffloadScratch scratch_;
  const Staging stagings_[2];
  const Line line_;
  const Letter letter_;
  const Exchange exchange_;
};

}  // namespace

void Offload(cudaStream_t stream, const OffloadProblem& problem, void* scratch,
             void* moe_scratch) {
  WithElement(problem.all.shape.dtype, [&]<typename T>(T) {
    Layer<T>(stream, problem, scratch, moe_scratch).Run();
  });
}

}  // namespace jax_moe::gpu
