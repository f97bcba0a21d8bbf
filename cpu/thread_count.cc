#include "cpu/thread_count.h"

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "cpu/system_files.h"
#include "cpu/topology.h"

namespace jax_moe::cpu {
namespace {

constexpr int kMaxThreads = 1024;

// No limit is written "max" in cgroup v2 and -1 in v1.
std::optional<double> QuotaOf(const std::string& folder, bool v2) {
  const std::string text = v2 ? ReadFile(folder + "/cpu.max")
                              : ReadFile(folder + "/cpu.cfs_quota_us") + " " +
                                    ReadFile(folder + "/cpu.cfs_period_us");
  double quota, period;
  if (sscanf(text.c_str(), "%lf %lf", &quota, &period) != 2 || quota <= 0 ||
      period <= 0) {
    return std::nullopt;
  }
  return quota / period;
}

int ParseCount(std::string_view text) {
  int count = 0;
  const char* last = text.data() + text.size();
  if (std::from_chars(text.data(), last, count).ptr != last || count < 1 ||
      count > kMaxThreads) {
    throw std::invalid_argument("JAX_MOE_NUM_THREADS=" + std::string(text) +
                                " is not a whole number from 1 to " +
                                std::to_string(kMaxThreads));
  }
  return count;
}

}  // namespace

std::optional<double> CgroupQuota(const std::string& root) {
  std::optional<double> tightest;
  // Each line is "id:controllers:path"; v2 lists no controllers.
  const std::string lines = ReadFile(root + "/proc/self/cgroup");
  for (size_t start = 0, end; start < lines.size(); start = end + 1) {
    end = std::min(lines.find('\n', start), lines.size());
    const size_t first = lines.find(':', start) + 1;
    const size_t second = lines.find(':', first);
    if (first <= start || second >= end) continue;
    const std::string controllers = lines.substr(first, second - first);
    const bool v2 = controllers.empty();
    if (!v2 && ("," + controllers + ",").find(",cpu,") == std::string::npos) {
      continue;
    }
    // A container may see only the top of the hierarchy that the path names.
    const std::string mount = root + "/sys/fs/cgroup" + (v2 ? "" : "/cpu");
    std::string path = lines.substr(second + 1, end - second - 1) + "/";
    for (size_t slash; (slash = path.rfind('/')) != std::string::npos;) {
      path.resize(slash);
      if (const std::optional<double> quota = QuotaOf(mount + path, v2)) {
        tightest = std::min(*quota, tightest.value_or(*quota));
      }
    }
  }
  return tightest;
}

int ThreadCount() {
  static const int count = [] {
    const char* setting = std::getenv("JAX_MOE_NUM_THREADS");
    if (setting && *setting) return ParseCount(setting);
    // Rounded down: a throttled thread stalls its stage for a whole period.
    const double cores = std::min<double>(AllowedCpus().size(),
                                          CgroupQuota().value_or(kMaxThreads));
    return std::clamp(static_cast<int>(cores), 1, kMaxThreads);
  }();
  return count;
}

}  // namespace jax_moe::cpu
