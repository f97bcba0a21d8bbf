// Prints the CPU's read bandwidth from DRAM in bytes a second, then the FLOP/s
// of the unit that the argument names: "tiles", a plain AMX bfloat16 kernel
// whose operands lie in L2; "pairs", AVX-512 BF16 or float32, whichever is
// faster; or float32 vectors of "512", "256" or "128" bits. Vectors work on
// registers alone.

#include <immintrin.h>
#include <omp.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <string_view>
#include <vector>

namespace {

// Reading one word brings in the whole cache line, whatever the vector width.
struct alignas(64) Line {
  uint64_t word;
};

// The best over several counts of read streams a thread, on huge pages.
double ReadBytesPerSecond() {
  constexpr size_t kBytes = size_t{4} << 30;
  constexpr size_t kPrefetchLines = 32;
  auto* data = static_cast<Line*>(mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  madvise(data, kBytes, MADV_HUGEPAGE);
  const int threads = omp_get_max_threads();
  const size_t share = kBytes / sizeof(Line) / threads;
#pragma omp parallel
  std::fill_n(data + share * omp_get_thread_num(), share, Line{1});

  double best = 0;
  for (int streams : {1, 4, 16}) {
    // Off a power of two, so that the streams fall in different cache sets.
    const size_t length = share / streams - 65;
    for (int run = 0; run < 4; ++run) {
      const double start = omp_get_wtime();
#pragma omp parallel
      {
        const Line* mine = data + share * omp_get_thread_num();
        uint64_t sum = 0;
        for (size_t at = 0; at < length; ++at) {
          for (int stream = 0; stream < streams; ++stream) {
            const Line* line = mine + stream * length + at;
            _mm_prefetch(line + kPrefetchLines, _MM_HINT_T1);
            sum += line->word;
          }
        }
        asm volatile("" : : "r"(sum));  // Keeps the loads.
      }
      const double bytes = sizeof(Line) * length * streams * threads;
      best = std::max(best, bytes / (omp_get_wtime() - start));
    }
  }
  munmap(data, kBytes);
  return best;
}

// A kernel of 2 x 2 tiles, cycling through 512 KiB of operands a thread. On a
// shared host its rate can fall threefold for a while, so this is the best of
// several runs.
double AmxFlopsPerSecond() {
#ifdef __AMX_BF16__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) return 0;
  constexpr size_t kSteps = 500'000;
  constexpr int kRuns = 10;
  double start = 0, shortest = 1e9;
#pragma omp parallel
  {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } config;
    struct alignas(64) Step {
      uint16_t tiles[4][512];
    };
    std::vector<Step> steps((512 << 10) / sizeof(Step));
    uint32_t random = 1;
    for (Step& step : steps) {
      for (auto& tile : step.tiles) {
        for (uint16_t& value : tile) {
          random = random * 1664525 + 1013904223;
          value = 0x3c00 | (random >> 16 & 0x81ff);
        }
      }
    }
    // GCC's tile intrinsics do not declare the memory they read.
    asm volatile("" : : "r"(&config), "r"(steps.data()) : "memory");
    _tile_loadconfig(&config);
    for (int run = 0; run < kRuns; ++run) {
#pragma omp single
      start = omp_get_wtime();
      for (size_t i = 0, at = 0; i < kSteps; ++i) {
        _tile_loadd(4, steps[at].tiles[0], 64);
        _tile_loadd(6, steps[at].tiles[2], 64);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, steps[at].tiles[3], 64);
        _tile_dpbf16ps(1, 4, 7);
        _tile_loadd(5, steps[at].tiles[1], 64);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
        if (++at == steps.size()) at = 0;
      }
#pragma omp barrier
#pragma omp single
      shortest = std::min(shortest, omp_get_wtime() - start);
    }
    _tile_release();
  }
  constexpr double kFlopsPerStep = 4 * 2 * 16 * 16 * 32;
  return omp_get_max_threads() * kSteps * kFlopsPerStep / shortest;
#else
  return 0;
#endif
}

// Twelve independent sums, which hide the latency of `step`.
template <int kBits, typename Step>
double VectorFlopsPerSecond(int flops_per_lane, Step step) {
  typedef float Vector __attribute__((vector_size(kBits / 8)));
  constexpr int kSums = 12, kSteps = 5'000'000;
  double best = 0;
  for (int run = 0; run < 5; ++run) {
    const double start = omp_get_wtime();
#pragma omp parallel
    {
      Vector sums[kSums] = {}, factor = Vector{} + 0.001f;
      for (int i = 0; i < kSteps; ++i) {
#pragma GCC unroll 12
        for (Vector& sum : sums) {
          asm volatile("" : "+v"(factor));  // Keeps the product in the loop.
          sum = step(sum, factor);
          asm volatile("" : "+v"(sum));
        }
      }
    }
    const double flops = 1.0 * kSteps * kSums * kBits / 32 * flops_per_lane;
    best = std::max(best,
                    omp_get_max_threads() * flops / (omp_get_wtime() - start));
  }
  return best;
}

// Zero for a unit that this CPU lacks.
double FlopsPerSecond(std::string_view unit) {
  const auto multiply_add = [](auto sum, auto x) { return sum + x * x; };
#ifdef __AVX512BF16__
  if (unit == "pairs") {
    const auto dot = [](__m512 sum, __m512 x) {
      return _mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(x));
    };
    return std::max(VectorFlopsPerSecond<512>(4, dot), FlopsPerSecond("512"));
  }
#endif
#ifdef __AVX512F__
  if (unit == "512") return VectorFlopsPerSecond<512>(2, multiply_add);
#endif
#ifdef __AVX2__
  if (unit == "256") return VectorFlopsPerSecond<256>(2, multiply_add);
#endif
  if (unit == "128") return VectorFlopsPerSecond<128>(2, multiply_add);
  return unit == "tiles" ? AmxFlopsPerSecond() : 0;
}

}  // namespace

int main(int argc, char** argv) {
  std::printf("%g\n", ReadBytesPerSecond());
  std::printf("%g\n", FlopsPerSecond(argc > 1 ? argv[1] : ""));
}
