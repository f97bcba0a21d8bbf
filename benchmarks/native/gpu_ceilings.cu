// Prints the rate, in bytes a second, at which a kernel in a CUDA graph can
// read cold memory.

#include <algorithm>
#include <cstdio>

namespace {

constexpr int kLaunches = 4;
constexpr size_t kBytes = size_t{1} << 30;

__global__ void Fill(unsigned* data, size_t count) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count;
       i += gridDim.x * blockDim.x) {
    data[i] = i * 2654435761u;
  }
}

__global__ void Read(const uint4* data, size_t count, unsigned* sink) {
  unsigned sum = 0;
#pragma unroll 8
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count;
       i += gridDim.x * blockDim.x) {
    const uint4 v = __ldcs(data + i);
    sum += v.x ^ v.y ^ v.z ^ v.w;
  }
  if (sum == 1) *sink = sum;  // Keeps the loads.
}

}  // namespace

int main() {
  unsigned* data;
  cudaMalloc(&data, kLaunches * kBytes);
  Fill<<<1024, 1024>>>(data, kLaunches * kBytes / sizeof *data);
  int multiprocessors;
  cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0);

  cudaStream_t stream;
  cudaStreamCreate(&stream);
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  constexpr size_t kVectors = kBytes / sizeof(uint4);
  for (int i = 0; i < kLaunches; ++i) {
    Read<<<2 * multiprocessors, 1024, 0, stream>>>(
        reinterpret_cast<uint4*>(data) + i * kVectors, kVectors, data);
  }
  cudaGraph_t graph;
  cudaStreamEndCapture(stream, &graph);
  cudaGraphExec_t replay;
  cudaGraphInstantiate(&replay, graph);

  cudaEvent_t start, end;
  cudaEventCreate(&start);
  cudaEventCreate(&end);
  float best = 1e9;
  for (int run = 0; run < 20; ++run) {
    cudaGraphLaunch(replay, stream);  // Hides the timed launch's latency.
    cudaEventRecord(start, stream);
    cudaGraphLaunch(replay, stream);
    cudaEventRecord(end, stream);
    cudaEventSynchronize(end);
    float milliseconds;
    cudaEventElapsedTime(&milliseconds, start, end);
    best = std::min(best, milliseconds);
  }
  std::printf("%g\n", kLaunches * kBytes / (best * 1e-3));
  return cudaGetLastError() != cudaSuccess;
}
