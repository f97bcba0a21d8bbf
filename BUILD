# The kernel libraries, for projects that call them from C++. CMakeLists.txt builds the Python
# package, and uses the same compiler options.

package(default_visibility = ["//visibility:public"])

COPTS = [
    "-std=c++20",
    "-O3",
]

cc_library(
    name = "common",
    hdrs = glob(["common/*.h"]),
)

# CPU, for x86-64: one source file for each instruction set, chosen at run time.

AVX2 = [
    "-mavx2",
    "-mfma",
    "-mf16c",
]

AVX512 = AVX2 + [
    "-mavx512f",
    "-mavx512bw",
    "-mavx512dq",
    "-mavx512vl",
]

ISAS = {
    "portable": [],
    "amx_model": ["-O1"],
    "avx2": AVX2,
    "avx512": AVX512,
    "avx512_bf16": AVX512 + ["-mavx512bf16"],
    "amx": AVX512 + [
        "-mavx512bf16",
        "-mavx512vbmi",
        "-mamx-tile",
        "-mamx-bf16",
    ],
}

cc_library(
    name = "cpu_headers",
    textual_hdrs = glob(["cpu/**/*.h"]),
    visibility = ["//visibility:private"],
    deps = [":common"],
)

[cc_library(
    name = "cpu_" + isa,
    srcs = ["cpu/isa/%s.cc" % isa],
    copts = COPTS + [
        "-ffp-contract=fast",
        "-Wno-psabi",
    ] + options,
    visibility = ["//visibility:private"],
    deps = [":cpu_headers"],
) for isa, options in ISAS.items()]

cc_library(
    name = "cpu_kernels",
    srcs = glob(["cpu/*.cc"]),
    hdrs = ["cpu/backend.h"],
    copts = COPTS,
    linkopts = ["-pthread"],
    deps = [":cpu_headers"] + [":cpu_" + isa for isa in ISAS],
)

# Not a cc_test, for which Bazel downloads its coverage tools.
cc_binary(
    name = "cpu_library_test",
    srcs = ["tests/cpu_library_test.cc"],
    copts = COPTS,
    deps = [
        ":cpu_headers",
        ":cpu_kernels",
    ],
)

# CUDA, compiled by the machine's own toolkit:
#   bazel build :cuda_kernels --define CUDA_HOME=... --define CUTLASS_INCLUDE=...

CUDA_SOURCES = glob([
    "cuda/**/*.cu",
    "cuda/*.cc",
])

ANY_CARD = "-gencode arch=compute_80,code=[sm_80,compute_80] -gencode arch=compute_90,code=sm_90"

HOPPER = "-gencode arch=compute_90a,code=sm_90a"

[genrule(
    name = source.replace("/", "_").replace(".", "_"),
    srcs = [source] + glob([
        "common/*.h",
        "cuda/**/*.h",
        "cuda/**/*.cuh",
    ]),
    outs = [source + ".pic.o"],
    cmd = " ".join([
        "$(CUDA_HOME)/bin/nvcc -c $(location %s) -o $@" % source,
        "-I$$(dirname $(location common/problem.h))/.. -isystem $(CUTLASS_INCLUDE)",
        "-Xcompiler=-fPIC --expt-relaxed-constexpr",
        HOPPER if source.startswith("cuda/hopper/") else ANY_CARD,
    ] + COPTS),
    tags = ["manual"],
    visibility = ["//visibility:private"],
) for source in CUDA_SOURCES]

cc_library(
    name = "cuda_kernels",
    srcs = [source + ".pic.o" for source in CUDA_SOURCES],
    hdrs = glob(["cuda/*.h"]),
    linkopts = [
        "-L$(CUDA_HOME)/lib64",
        "-lcudart_static",
        "-ldl",
        "-lrt",
        "-pthread",
    ],
    tags = ["manual"],
    deps = [":common"],
)
