#ifndef JAX_MOE_COMMON_ARENA_H_
#define JAX_MOE_COMMON_ARENA_H_

#include <cstddef>
#include <cstdint>

#include "common/portability.h"

namespace jax_moe {

// Carves a call's scratch into arrays. On a null base it only measures, so the
// code that lays scratch out is also the code that sizes it.
class Arena {
 public:
  static constexpr size_t kAlignment = 128;

  explicit Arena(void* base = nullptr)
      : base_(RoundUp(reinterpret_cast<uintptr_t>(base), kAlignment)) {}

  template <typename T>
  T* Take(size_t count) {
    const uintptr_t address = base_ + used_;
    used_ += RoundUp(count * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(address);
  }

  // For scratch that is one array.
  template <typename T>
  static size_t BytesFor(size_t count) {
    Arena arena;
    arena.Take<T>(count);
    return arena.bytes();
  }

  // Enough for any alignment of the base.
  size_t bytes() const { return used_ + kAlignment; }

 private:
  uintptr_t base_;
  size_t used_ = 0;
};

}  // namespace jax_moe

#endif  // JAX_MOE_COMMON_ARENA_H_
