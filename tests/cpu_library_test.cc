// Calls the CPU library as another project would, on the kernels that it picks
// for this machine. Bazel builds and runs it.

#include <cstdio>
#include <optional>

#include "common/encoding.h"
#include "cpu/test/random_layer.h"

int main() {
  using jax_moe::Code;
  const std::optional<Code> codes[] = {std::nullopt, Code::kInt8, Code::kE4M3,
                                       Code::kInt4, Code::kE2M1};
  for (const std::optional<Code> code : codes) {
    for (int seed = 1; seed <= 9; ++seed) {
      const jax_moe::cpu::RandomLayer layer(seed, code);
      if (layer.IsRight(layer.Run())) continue;
      fprintf(stderr, "wrong: seed %d, code %d\n", seed,
              code ? static_cast<int>(*code) : -1);
      return 1;
    }
  }
  puts("cpu_library_test: every layer is right");
}
