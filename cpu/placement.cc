#include "cpu/placement.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdint>
#include <string>
#include <system_error>
#include <vector>

#include "common/portability.h"
#include "cpu/topology.h"

namespace jax_moe::cpu {
namespace {

// Moves the pages that lie wholly in [first, last). The node is preferred and
// not required, so that a full one costs speed and never the process.
void MovePages(uintptr_t first, uintptr_t last, int node_number) {
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  first = RoundUp(first, page);
  last -= last % page;
  if (first >= last) return;
  // A mapped file's pages can be moved only once this process has read them.
  for (uintptr_t at = first; at < last; at += page) {
    static_cast<void>(*reinterpret_cast<const volatile char*>(at));
  }
#ifdef SYS_mbind
  constexpr int kPreferred = 1, kMove = 2, kBits = sizeof(long) * CHAR_BIT;
  std::vector<unsigned long> mask(node_number / kBits + 1);
  mask.back() = 1ul << node_number % kBits;
  if (syscall(SYS_mbind, first, last - first, kPreferred, mask.data(),
              mask.size() * kBits + 1, kMove) == 0) {
    return;
  }
#else
  errno = ENOSYS;
#endif
  const int error = errno;
  throw std::system_error(
      error, std::generic_category(),
      "mbind could not move weights to node " + std::to_string(node_number));
}

}  // namespace

std::vector<int64_t> PlaceExperts(uintptr_t address, int64_t layers,
                                  int experts, int64_t matrix_bytes) {
  const Topology& topology = Topology::Get();
  std::vector<int64_t> layer_bytes(topology.size()), placed(topology.size());
  for (int expert = 0; expert < experts; ++expert) {
    layer_bytes[topology.NodeOfExpert(expert, experts)] += matrix_bytes;
  }
  for (int64_t layer = 0; layer < layers; ++layer) {
    for (int node = 0; node < topology.size(); ++node) {
      const int64_t bytes = layer_bytes[node];
      if (topology.size() > 1) {
        MovePages(address, address + bytes, topology.nodes()[node].first);
      }
      address += bytes;
      placed[node] += bytes;
    }
  }
  return placed;
}

}  // namespace jax_moe::cpu
