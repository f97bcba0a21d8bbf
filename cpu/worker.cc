#include "cpu/worker.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <memory>
#include <mutex>
#include <new>
#include <stdexcept>
#include <thread>

#include "cpu/backend.h"
#include "cpu/stats.h"
#include "cpu/thread_pool.h"

namespace jax_moe::cpu {
namespace {

// A GPU cannot wake a thread, so an idle worker looks between naps. A nap is a
// small share of the time that it has been idle.
constexpr std::chrono::milliseconds kSpin(2), kLongestNap(4);
constexpr int kIdlePerNap = 64;

constexpr size_t kLeastMailboxBytes = 1 << 20;

std::atomic<Fault> injected = Fault::kNone;

void Prefetch(const void* data, size_t bytes) {
  for (size_t at = 0; at < bytes; at += 64) {
    __builtin_prefetch(static_cast<const std::byte*>(data) + at);
  }
}

// What a device has written is in no cache of this core. The layer would take
// those misses one after another, which a short call notices.
void PrefetchRequest(const Mailbox& mailbox) {
  constexpr size_t kRoutingBytes = 1 << 10, kMostTokenBytes = 16 << 10;
  Prefetch(&mailbox.request, sizeof(mailbox.request));
  Prefetch(&mailbox + 1, kRoutingBytes);
  const MoeShape& shape = mailbox.request.shape;
  Prefetch(mailbox.request.x,
           std::min<size_t>(shape.tokens * shape.hidden * SizeOf(shape.dtype),
                            kMostTokenBytes));
}

class Worker {
 public:
  // Never destroyed, so the process may exit during a call.
  static Worker& Get() {
    static Worker& worker = *new Worker;
    return worker;
  }

  void Watch(Mailbox* mailbox) {
    auto* entry = new Entry{mailbox, 0, entries_.load()};
    while (!entries_.compare_exchange_weak(entry->next, entry)) {
    }
  }

 private:
  struct Entry {
    Mailbox* mailbox;
    uint32_t seen;
    Entry* next;
  };

  Worker() {
    std::thread([this] { Work(); }).detach();
    // The driver's own handler, which runs after this one, frees the weights.
    std::atexit([] { Get().Retire(); });
  }

  void Retire() {
    retired_ = true;
    const std::lock_guard last_request(busy_);
  }

  [[noreturn]] void Work() {
#ifdef __linux__
    pthread_setname_np(pthread_self(), "jax_moe_offload");
#endif
    while (true) {
      const Clock::time_point start = Clock::now();
      for (Backoff backoff; !AnswerAll();) {
        if (backoff.waited() < kSpin) {
          backoff.Pause();
        } else {
          std::this_thread::sleep_for(std::min<Clock::duration>(
              (Clock::now() - start) / kIdlePerNap, kLongestNap));
        }
      }
    }
  }

  // Returns whether there was a request.
  bool AnswerAll() {
    bool found = false;
    for (Entry* entry = entries_.load(); entry; entry = entry->next) {
      Mailbox& mailbox = *entry->mailbox;
      const uint32_t posted = std::atomic_ref(mailbox.posted).load();
      if (posted == entry->seen) continue;
      entry->seen = posted;
      found = true;
      if (injected == Fault::kSilence) continue;
      PrefetchRequest(mailbox);
      const uint64_t status = Compute(mailbox.request) ? 0 : Mailbox::kFailed;
      std::atomic_ref(mailbox.answer).store(posted | status);
    }
    return found;
  }

  // A device can learn only that it failed, so the reason is printed.
  bool Compute(const MoeProblem& problem) {
    const std::lock_guard request(busy_);
    if (retired_) return true;  // Nobody is left to read the result.
    try {
      if (injected == Fault::kFail) throw std::runtime_error("injected fault");
      const size_t bytes = Backend::MoeScratchBytes(problem.shape);
      if (bytes > scratch_bytes_) {
        scratch_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
        scratch_bytes_ = bytes;
      }
      Backend::Moe(problem, scratch_.get());
      return true;
    } catch (const std::exception& failure) {
      std::fprintf(stderr, "jax_moe: offloaded experts failed on the CPU: %s\n",
                   failure.what());
      return false;
    }
  }

  std::atomic<Entry*> entries_ = nullptr;
  std::atomic<bool> retired_ = false;
  std::mutex busy_;
  std::unique_ptr<std::byte[]> scratch_;
  size_t scratch_bytes_ = 0;
};

}  // namespace

Mailbox* NewMailbox(size_t bytes) {
  Worker& worker = Worker::Get();
  // Sizes double, so that growing batches leave few mailboxes behind.
  bytes = std::bit_ceil(std::max(bytes, kLeastMailboxBytes));
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  auto* mailbox = new (memory) Mailbox{};
  mailbox->bytes = bytes;
  worker.Watch(mailbox);
  return mailbox;
}

void InjectFault(Fault fault) { injected = fault; }

}  // namespace jax_moe::cpu
