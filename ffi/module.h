// The part of the Python extension that the backends share: the table of
// handlers and the scratch sizes.

#ifndef JAX_MOE_FFI_MODULE_H_
#define JAX_MOE_FFI_MODULE_H_

#include <cstdint>
#include <exception>
#include <new>
#include <stdexcept>
#include <string>

#include "common/problem.h"
#include "ffi/call.h"
#include "ffi/offload.h"
#include "ffi/problems.h"
#include "nanobind/nanobind.h"
#include "xla/ffi/api/ffi.h"

namespace jax_moe::ffi {

// `Backend` is a class of static functions, one an operation. `Stream` is empty
// or the stream type that each of them takes first.
template <typename Backend, typename... Stream>
class Module {
 public:
  // `kOffload` is the backend's function for offloaded layers.
  template <auto kOffload>
  static void Define(nanobind::module_& module) {
    nanobind::dict handlers;
    Register<RunRoute>(handlers);
    Register<RunMoe>(handlers);
    Register<RunOffload<Backend, kOffload, Stream...>>(handlers);
    Register<RunRaggedDot>(handlers);
    Register<RunGroupedGemm>(handlers);
    Register<RunReduceRows>(handlers);
    module.attr("handlers") = handlers;
    module.attr("MAX_EXPERTS") = kMaxExperts;

    using nanobind::literals::operator""_a;
    module.def(
        "moe_scratch_bytes",
        [](int32_t dtype, int64_t tokens, int top_k, int experts, int hidden,
           int intermediate, int output, bool gated) {
          return Backend::MoeScratchBytes({static_cast<DType>(dtype), tokens,
                                           top_k, experts, hidden, intermediate,
                                           output, gated});
        },
        "dtype"_a, "tokens"_a, "top_k"_a, "experts"_a, "hidden"_a,
        "intermediate"_a, "output"_a, "gated"_a);
    module.def("ragged_dot_scratch_bytes", &Backend::RaggedDotScratchBytes,
               "groups"_a);
    module.def("grouped_gemm_scratch_bytes", &Backend::GroupedGemmScratchBytes,
               "products"_a);
    module.def("reduce_rows_scratch_bytes", &Backend::ReduceRowsScratchBytes,
               "rows"_a, "length"_a);
  }

 private:
  struct RunRoute {
    static constexpr char kName[] = "jax_moe_route";
    static void Run(Stream... stream, Call& call) {
      Backend::Route(stream..., ParseRoute(call));
    }
  };

  struct RunMoe {
    static constexpr char kName[] = "jax_moe_moe";
    static void Run(Stream... stream, Call& call) {
      const MoeProblem problem = ParseMoe(call);
      const size_t bytes = Backend::MoeScratchBytes(problem.shape);
      Backend::Moe(stream..., problem, call.Output("scratch").Scratch(bytes));
    }
  };

  struct RunRaggedDot {
    static constexpr char kName[] = "jax_moe_ragged_dot";
    static void Run(Stream... stream, Call& call) {
      const RaggedDotProblem problem = ParseRaggedDot(call);
      const size_t bytes = Backend::RaggedDotScratchBytes(problem.groups);
      Backend::RaggedDot(stream..., problem,
                         call.Output("scratch").Scratch(bytes));
    }
  };

  struct RunGroupedGemm {
    static constexpr char kName[] = "jax_moe_grouped_gemm";
    static void Run(Stream... stream, Call& call) {
      const GroupedGemmProblem problem = ParseGroupedGemm(call);
      const size_t bytes =
          Backend::GroupedGemmScratchBytes(problem.products.size());
      Backend::GroupedGemm(stream..., problem,
                           call.Output("scratch").Scratch(bytes));
    }
  };

  struct RunReduceRows {
    static constexpr char kName[] = "jax_moe_reduce_rows";
    static void Run(Stream... stream, Call& call) {
      const RowProblem problem = ParseReduceRows(call);
      const size_t bytes =
          Backend::ReduceRowsScratchBytes(problem.rows, problem.length);
      Backend::ReduceRows(stream..., problem,
                          call.Output("scratch").Scratch(bytes));
    }
  };

  // No exception crosses into XLA.
  template <typename Operation>
  static xla::ffi::Error Invoke(Stream... stream,
                                xla::ffi::RemainingArgs operands,
                                xla::ffi::RemainingRets results,
                                xla::ffi::Dictionary attributes) {
    const auto message = [](const char* reason) {
      return std::string(Operation::kName) + ": " + reason;
    };
    try {
      Call call(operands, results, attributes);
      Operation::Run(stream..., call);
      return xla::ffi::Error::Success();
    } catch (const std::invalid_argument& failure) {
      return xla::ffi::Error::InvalidArgument(message(failure.what()));
    } catch (const std::bad_alloc&) {
      return {xla::ffi::ErrorCode::kResourceExhausted,
              message("out of host memory")};
    } catch (const std::exception& failure) {
      return xla::ffi::Error::Internal(message(failure.what()));
    }
  }

  template <typename Operation>
  static XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame) {
    static const auto* handler =
        [] {
          using xla::ffi::Ffi;
          if constexpr (sizeof...(Stream) == 0) {
            return Ffi::Bind().RemainingArgs().RemainingRets().Attrs().To(
                Invoke<Operation>);
          } else {
            return Ffi::Bind()
                .Ctx<xla::ffi::PlatformStream<Stream>...>()
                .RemainingArgs()
                .RemainingRets()
                .Attrs()
                .To(Invoke<Operation>,
                    {xla::ffi::Traits::kCmdBufferCompatible});
          }
        }()
            .release();
    return handler->Call(frame);
  }

  template <typename Operation>
  static void Register(nanobind::dict& handlers) {
    handlers[Operation::kName] =
        nanobind::capsule(reinterpret_cast<void*>(&Handle<Operation>));
  }
};

}  // namespace jax_moe::ffi

#endif  // JAX_MOE_FFI_MODULE_H_
