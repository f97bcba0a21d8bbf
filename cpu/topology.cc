#include "cpu/topology.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <iterator>
#include <numeric>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "cpu/system_files.h"

namespace jax_moe::cpu {
namespace {

// Reads a list such as "0-3,8,10-11".
std::vector<int> ReadList(const std::string& path) {
  const std::string text = ReadFile(path);
  std::vector<int> values;
  for (size_t at = 0; at < text.size();) {
    int first, last;
    const int found = sscanf(&text[at], "%d-%d", &first, &last);
    if (found < 1) break;
    do values.push_back(first);
    while (found == 2 && ++first <= last);
    at = std::min(text.find(',', at), text.size()) + 1;
  }
  return values;
}

std::atomic<const Topology*> injected = nullptr;

}  // namespace

std::vector<int> AllowedCpus() {
  std::vector<int> cpus;
#ifdef __linux__
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) == 0) {
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
    }
    return cpus;
  }
#endif
  cpus.resize(std::max(std::thread::hardware_concurrency(), 1u));
  std::iota(cpus.begin(), cpus.end(), 0);
  return cpus;
}

std::vector<Node> ReadNodes(const std::vector<int>& cpus,
                            const std::string& root) {
  const std::string folder = root + "/sys/devices/system/node/";
  std::vector<Node> nodes;
  for (const int number : ReadList(folder + "online")) {
    std::vector<int> usable;
    std::ranges::set_intersection(
        ReadList(folder + "node" + std::to_string(number) + "/cpulist"), cpus,
        std::back_inserter(usable));
    if (!usable.empty()) nodes.emplace_back(number, std::move(usable));
  }
  if (nodes.empty()) nodes.emplace_back(0, cpus);
  return nodes;
}

// Never destroyed: a call may be running at exit.
const Topology& Topology::Get() {
  if (const Topology* topology = injected.load()) return *topology;
  static const auto* const machine = new Topology(ReadNodes(AllowedCpus()));
  return *machine;
}

void Topology::Inject(std::vector<Node> nodes) {
  const auto is_valid = [](const Node& node) {
    return node.first >= 0 && !node.second.empty() &&
           std::ranges::min(node.second) >= 0;
  };
  if (nodes.empty() || !std::ranges::all_of(nodes, is_valid)) {
    throw std::invalid_argument("a topology needs nodes, each with CPUs");
  }
  injected.store(new Topology(std::move(nodes)));
}

Topology::Topology(std::vector<Node> nodes) : nodes_(std::move(nodes)) {
  // Each CPU's place in line is how full its node is once that CPU is busy.
  std::vector<std::pair<double, int>> line;
  for (int node = 0; node < size(); ++node) {
    const std::vector<int>& cpus = nodes_[node].second;
    for (size_t i = 0; i < cpus.size(); ++i) {
      if (cpus[i] >= std::ssize(node_of_cpu_)) node_of_cpu_.resize(cpus[i] + 1);
      node_of_cpu_[cpus[i]] = node;
      line.emplace_back((i + 0.5) / cpus.size(), node);
    }
  }
  std::ranges::sort(line);
  for (const auto& [fullness, node] : line) node_of_thread_.push_back(node);
}

int Topology::NodeOfExpert(int expert, int experts) const {
  return int64_t{expert} * size() / experts;
}

int Topology::CurrentNode() const {
#ifdef __linux__
  const size_t cpu = size() > 1 ? sched_getcpu() : -1;
  if (cpu < node_of_cpu_.size()) return node_of_cpu_[cpu];
#endif
  return 0;
}

void Topology::Bind([[maybe_unused]] int thread) const {
#ifdef __linux__
  if (size() == 1) return;
  cpu_set_t mask;
  CPU_ZERO(&mask);
  const int node = node_of_thread_[thread % node_of_thread_.size()];
  for (const int cpu : nodes_[node].second) CPU_SET(cpu, &mask);
  // If the CPUs have been taken away since, the thread runs where it still may,
  // and takes the tasks of the node that it finds itself on.
  sched_setaffinity(0, sizeof mask, &mask);
#endif
}

}  // namespace jax_moe::cpu
