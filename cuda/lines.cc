#include "cuda/lines.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <optional>
#include <stdexcept>
#include <vector>

#include "cuda/device.h"

namespace jax_moe::gpu {
namespace {

std::atomic<OpenMailbox> open_mailbox = nullptr;

// Lets the thread set things up in the middle of a capture.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

struct Entry {
  std::optional<cudaStream_t> stream;  // None for graphs.
  Mailbox* mailbox;
};

struct Directory {
  std::mutex turn;
  std::vector<Entry> entries;
};

Directory& CurrentDirectory() {
  static auto& mutex = *new std::mutex;
  static auto& directories = *new std::map<int, Directory>;
  const int ordinal = CurrentDevice().ordinal;
  const std::lock_guard lock(mutex);
  return directories[ordinal];
}

}  // namespace

void ConnectWorker(OpenMailbox open) { open_mailbox = open; }

Line::Line(cudaStream_t stream, size_t bytes) {
  cudaStreamCaptureStatus capture;
  Check(cudaStreamIsCapturing(stream, &capture), "examining the stream");
  std::optional<cudaStream_t> user;
  if (capture == cudaStreamCaptureStatusNone) user = stream;

  Directory& directory = CurrentDirectory();
  turn_ = std::unique_lock(directory.turn);
  std::vector<Entry>& entries = directory.entries;
  number_ = std::ranges::find_if(entries,
                                 [&](const Entry& entry) {
                                   return entry.stream == user &&
                                          entry.mailbox->bytes >= bytes;
                                 }) -
            entries.begin();
  if (number_ == std::ssize(entries)) {
    if (!open_mailbox) throw std::logic_error("the CPU's worker is unknown");
    if (number_ == kMaxLines) {
      throw std::runtime_error("too many streams have run offloaded experts");
    }
    const RelaxedCapture relaxed;
    Mailbox* mailbox = open_mailbox.load()(bytes);
    Check(cudaHostRegister(mailbox, mailbox->bytes, cudaHostRegisterMapped),
          "pinning host memory for the tokens");
    entries.push_back({user, mailbox});
  }
  mailbox_ = entries[number_].mailbox;
}

const SideStream& SideStream::Get() {
  thread_local std::map<int, SideStream> sides;
  const int ordinal = CurrentDevice().ordinal;
  if (!sides.contains(ordinal)) {
    const RelaxedCapture relaxed;
    SideStream side;
    Check(cudaStreamCreateWithFlags(&side.stream, cudaStreamNonBlocking),
          "creating a stream");
    for (cudaEvent_t* event :
         {side.filled, side.filled + 1, side.emptied, side.emptied + 1}) {
      Check(cudaEventCreateWithFlags(event, cudaEventDisableTiming),
            "creating an event");
    }
    sides[ordinal] = side;
  }
  return sides[ordinal];
}

bool IsPinned(const void* data) {
  cudaPointerAttributes attributes;
  Check(cudaPointerGetAttributes(&attributes, data), "examining a pointer");
  return attributes.type == cudaMemoryTypeHost;
}

}  // namespace jax_moe::gpu
