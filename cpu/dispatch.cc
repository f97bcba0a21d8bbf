#include "cpu/dispatch.h"

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "cpu/kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace jax_moe::cpu {
namespace {

struct Candidate {
  KernelChoice selected;
  // A value of JAX_MOE_CPU_ISA asks for the first that can run of those whose
  // setting starts with it.
  std::string_view setting;
  std::string obstacle;  // Empty if it can run.
};

Candidate MakeCandidate(const char* name, const char* setting,
                        const Kernels& kernels, std::string obstacle = "") {
  return {{name, "set by select()", &kernels}, setting, obstacle};
}

#ifdef __x86_64__
struct Cpuid {
  explicit Cpuid(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

bool HasAll(unsigned bits, unsigned wanted) {
  return (bits & wanted) == wanted;
}

// The kinds of registers that the operating system saves.
unsigned SavedState() {
  if (!HasAll(Cpuid(1).ecx, bit_OSXSAVE)) return 0;
  unsigned low, high;
  asm("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

// Linux gives a process tile registers only on request.
std::string RequestTiles() {
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) return "";
  return std::string("AMX permission refused (") + strerror(errno) + ")";
#else
  return "AMX permission needs Linux";
#endif
}

// Intel's cores multiply bfloat16 pairs at about half the rate of float32.
const Kernels& Avx512Bf16Kernels() {
  if (Cpuid(0).ebx != signature_INTEL_ebx) return kAvx512Bf16Kernels;
  static Kernels kernels = kAvx512Bf16Kernels;
  kernels.multiply = [](const Task& task, TaskQueue& queue,
                        Workspace& workspace) {
    (task.gemm->round_rows ? kAvx512Bf16Kernels : kAvx512Kernels)
        .multiply(task, queue, workspace);
  };
  return kernels;
}

std::vector<Candidate> X86Candidates() {
  constexpr unsigned kYmmState = 0x6, kZmmState = 0xe0, kTileState = 0x60000;
  constexpr unsigned kAmxBf16TileAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  const unsigned state = SavedState();
  const bool avx2 = HasAll(state, kYmmState) &&
                    HasAll(Cpuid(1).ecx, bit_FMA | bit_F16C) &&
                    HasAll(Cpuid(7).ebx, bit_AVX2);
  const bool avx512 = avx2 && HasAll(state, kZmmState) &&
                      HasAll(Cpuid(7).ebx, bit_AVX512F | bit_AVX512BW |
                                               bit_AVX512DQ | bit_AVX512VL);
  const bool bf16 = avx512 && HasAll(Cpuid(7, 1).eax, bit_AVX512BF16) &&
                    HasAll(Cpuid(7).ecx, bit_AVX512VNNI);
  const bool amx = bf16 && HasAll(Cpuid(7).edx, kAmxBf16TileAndInt8) &&
                   HasAll(Cpuid(7).ecx, bit_AVX512VBMI);
  return {MakeCandidate("amx", "amx", kAmxKernels,
                        !amx ? "this CPU has no AMX"
                        : !HasAll(state, kTileState)
                            ? "the operating system does not enable AMX"
                            : RequestTiles()),
          MakeCandidate("avx512_bf16", "avx512", Avx512Bf16Kernels(),
                        bf16 ? "" : "this CPU has no AVX-512 BF16"),
          MakeCandidate("avx512", "avx512f", kAvx512Kernels,
                        avx512 ? "" : "this CPU has no AVX-512"),
          MakeCandidate("avx2", "avx2", kAvx2Kernels,
                        avx2 ? "" : "this CPU has no AVX2 with FMA and F16C")};
}
#endif

// Never destroyed, like the default choice: a call may be running at exit.
const std::vector<Candidate>& Candidates() {
  static const auto* const candidates = [] {
    auto* all = new std::vector<Candidate>;
#ifdef __x86_64__
    *all = X86Candidates();
#endif
    all->push_back(MakeCandidate("portable", "portable", kPortableKernels));
    all->push_back(MakeCandidate("amx_model", "", kAmxModelKernels));
    return all;
  }();
  return *candidates;
}

KernelChoice Best() {
  std::string reason = "the best that runs here";
  const char* separator = ": ";
  const Candidate* candidate = Candidates().data();
  for (; !candidate->obstacle.empty(); ++candidate, separator = "; ") {
    reason += separator + candidate->obstacle;
  }
  return {candidate->selected.name, reason, candidate->selected.kernels};
}

KernelChoice FromSetting(const std::string& setting) {
  const std::string prefix = "JAX_MOE_CPU_ISA=" + setting;
  if (setting != "amx" && setting != "avx512" && setting != "avx512f" &&
      setting != "avx2" && setting != "portable") {
    throw std::invalid_argument(
        prefix + " is none of amx, avx512, avx512f, avx2 and portable");
  }
  std::string obstacle = "this CPU is not x86-64";
  for (const Candidate& candidate : Candidates()) {
    if (!candidate.setting.starts_with(setting)) continue;
    obstacle = candidate.obstacle;
    if (obstacle.empty()) {
      return {candidate.selected.name, "set by " + prefix,
              candidate.selected.kernels};
    }
  }
  throw std::invalid_argument(prefix + " cannot be used: " + obstacle);
}

std::atomic<const KernelChoice*> selection = nullptr;

}  // namespace

std::vector<std::string> KernelNames() {
  std::vector<std::string> names;
  for (const Candidate& candidate : Candidates()) {
    if (candidate.obstacle.empty()) names.push_back(candidate.selected.name);
  }
  return names;
}

const KernelChoice& ChosenKernels() {
  if (const KernelChoice* selected = selection.load()) return *selected;
  static const KernelChoice* const default_choice = [] {
    const char* setting = std::getenv("JAX_MOE_CPU_ISA");
    return new KernelChoice(setting && *setting ? FromSetting(setting)
                                                : Best());
  }();
  return *default_choice;
}

void SelectKernels(const std::optional<std::string>& name) {
  if (!name) return selection.store(nullptr);
  for (const Candidate& candidate : Candidates()) {
    if (candidate.selected.name != *name) continue;
    if (candidate.obstacle.empty()) return selection.store(&candidate.selected);
    throw std::invalid_argument("kernel " + *name +
                                " cannot be used: " + candidate.obstacle);
  }
  throw std::invalid_argument("there is no kernel named " + *name);
}

}  // namespace jax_moe::cpu
