#include "cpu/pages.h"

#include <sys/mman.h>

#include <cstdint>
#include <vector>

#include "common/portability.h"
#include "cpu/thread_pool.h"

namespace jax_moe::cpu {

void FaultIn([[maybe_unused]] const std::vector<Region>& regions) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20, kMinBytes = 4 * kHugePage;
  std::vector<char*> pages;
  for (const auto& [data, bytes] : regions) {
    if (bytes < kMinBytes) continue;
    const uintptr_t start = reinterpret_cast<uintptr_t>(data);
    char* first = reinterpret_cast<char*>(RoundUp(start, kHugePage));
    const int64_t count =
        (static_cast<char*>(data) + bytes - first) / kHugePage;
    if (madvise(first, count * kHugePage, MADV_HUGEPAGE) != 0) continue;
    for (int64_t i = 0; i < count; ++i) pages.push_back(first + i * kHugePage);
  }
  if (pages.empty()) return;
  // One thread for each page: all that fault on the same page clear one each.
  ParallelFor(Stage::kPages, pages.size(),
              [&](int64_t page, Workspace&) { *pages[page] = 0; });
#endif
}

}  // namespace jax_moe::cpu
