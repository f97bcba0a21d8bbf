#ifndef JAX_MOE_CPU_SYSTEM_FILES_H_
#define JAX_MOE_CPU_SYSTEM_FILES_H_

#include <cstdio>
#include <string>

namespace jax_moe::cpu {

// A file of /proc or /sys, which holds a page at most. Empty if unreadable.
inline std::string ReadFile(const std::string& path) {
  std::string text(4096, '\0');
  FILE* file = fopen(path.c_str(), "re");
  if (!file) return "";
  text.resize(fread(text.data(), 1, text.size(), file));
  fclose(file);
  return text;
}

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_SYSTEM_FILES_H_
