// The NUMA nodes that this process may run on. Outside this file a node is an
// index into that list, which need not be its number in the system.

#ifndef JAX_MOE_CPU_TOPOLOGY_H_
#define JAX_MOE_CPU_TOPOLOGY_H_

#include <string>
#include <utility>
#include <vector>

namespace jax_moe::cpu {

// The system's number for a node, and the CPUs that may be used there.
using Node = std::pair<int, std::vector<int>>;

// The CPUs in the calling thread's affinity mask, in order.
std::vector<int> AllowedCpus();

// The nodes that have any of `cpus`, as /sys under `root` describes them. A
// system that describes none is one node.
std::vector<Node> ReadNodes(const std::vector<int>& cpus,
                            const std::string& root = "");

class Topology {
 public:
  // The machine's, read at the first call, unless another was injected.
  static const Topology& Get();

  // For tests. Workers that have already started stay where they are.
  static void Inject(std::vector<Node> nodes);

  const std::vector<Node>& nodes() const { return nodes_; }
  int size() const { return nodes_.size(); }

  // Each node holds an equal range of a layer's experts. Both placement and
  // scheduling follow this rule, so a call need not look at its addresses.
  int NodeOfExpert(int expert, int experts) const;

  int CurrentNode() const;

  // Binds the calling thread to a node. The pool's first threads, however many,
  // are spread over the nodes in proportion to their CPUs.
  void Bind(int thread) const;

 private:
  explicit Topology(std::vector<Node> nodes);

  std::vector<Node> nodes_;
  std::vector<int> node_of_cpu_;
  std::vector<int> node_of_thread_;
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_TOPOLOGY_H_
