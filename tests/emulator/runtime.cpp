// The emulated CUDA runtime. It enforces the real one's launch limits, and that all work goes to
// the caller's device and stream. The tests reach the extern "C" functions through ctypes.
#include <algorithm>
#include <cstring>
#include <map>

#include "cuda_runtime_api.h"
#include "fragments.h"
#include "machine.h"

// support/emulation.py declares the same fields.
struct Gpu {
  int multiprocessors, shared_bytes, cooperative;
  int occupancy;               // blocks for each multiprocessor, at most
  int usable_multiprocessors;  // fewer than it reports, as under MPS
  int callers_device, callers_stream;
  int current_device, plain_launches, cooperative_launches, most_blocks;
  unsigned seed;
};

namespace {

constexpr int kDevices = 2, kSharedWithoutOptIn = 48 << 10, kMaxThreads = 256;

Gpu gpu;
std::vector<emulator::Region> memory;
std::map<std::pair<int, const void*>, int> opted_in;
std::string message;

cudaError_t fail(cudaError_t status, const std::string& why) {
  message = why;
  return status;
}

bool fits(const void* kernel, std::size_t shared_bytes) {
  const auto found = opted_in.find({gpu.current_device, kernel});
  const int limit = found == opted_in.end() ? kSharedWithoutOptIn : found->second;
  return shared_bytes <= static_cast<std::size_t>(limit);
}

cudaError_t check_place(cudaStream_t stream) {
  if (gpu.current_device != gpu.callers_device) return fail(cudaErrorInvalidDevice, "wrong device");
  if (reinterpret_cast<std::intptr_t>(stream) != gpu.callers_stream) {
    return fail(cudaErrorInvalidValue, "wrong stream");
  }
  return cudaSuccess;
}

cudaError_t launch(const void* kernel, dim3 grid, dim3 block, void** arguments,
                   std::size_t shared_bytes, cudaStream_t stream, bool cooperative) {
  if (const cudaError_t status = check_place(stream)) return status;
  if (grid.x == 0 || block.x == 0 || block.x % 128 || block.x > kMaxThreads) {
    return fail(cudaErrorInvalidValue, "invalid grid or block");
  }
  if (!fits(kernel, shared_bytes)) return fail(cudaErrorInvalidValue, "too much shared memory");
  const int blocks = grid.x;
  if (cooperative && !gpu.cooperative) return fail(cudaErrorInvalidValue, "not supported");
  if (cooperative && blocks > gpu.usable_multiprocessors * gpu.occupancy) {
    return fail(cudaErrorCooperativeLaunchTooLarge, "too many blocks in cooperative launch");
  }
  ++(cooperative ? gpu.cooperative_launches : gpu.plain_launches);
  gpu.most_blocks = std::max(gpu.most_blocks, blocks);

  const auto function = reinterpret_cast<void (*)(const void*)>(const_cast<void*>(kernel));
  const emulator::Grid shape{blocks, static_cast<int>(block.x), static_cast<int>(shared_bytes),
                             cooperative};
  const std::string failure =
      emulator::run_grid(shape, memory, gpu.seed++, [&] { function(arguments[0]); });
  return failure.empty() ? cudaSuccess : fail(cudaErrorLaunchFailure, failure);
}

}  // namespace

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return message.c_str(); }

cudaError_t cudaGetDevice(int* device) {
  *device = gpu.current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return fail(cudaErrorInvalidDevice, "invalid device");
  gpu.current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device) {
  if (device != gpu.callers_device) return fail(cudaErrorInvalidDevice, "wrong device");
  const int values[] = {gpu.multiprocessors, gpu.shared_bytes, gpu.cooperative};
  *value = values[name];
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  attributes->sharedSizeBytes = 0;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int value) {
  if (value > gpu.shared_bytes) return fail(cudaErrorInvalidValue, "too much shared memory");
  opted_in[{gpu.current_device, kernel}] = value;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* kernel, int,
                                                          std::size_t shared_bytes) {
  *blocks = fits(kernel, shared_bytes) ? gpu.occupancy : 0;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream) {
  if (const cudaError_t status = check_place(stream)) return status;
  const auto at = reinterpret_cast<std::uintptr_t>(to);
  for (const emulator::Region& region : memory) {
    if (at < region.begin || at + bytes > region.end) continue;
    std::memset(to, value, bytes);
    return cudaSuccess;
  }
  return fail(cudaErrorInvalidValue, "an access outside every buffer");
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             std::size_t shared_bytes, cudaStream_t stream) {
  return launch(kernel, grid, block, arguments, shared_bytes, stream, false);
}

cudaError_t cudaLaunchCooperativeKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                                        std::size_t shared_bytes, cudaStream_t stream) {
  return launch(kernel, grid, block, arguments, shared_bytes, stream, true);
}

#pragma GCC visibility push(default)
extern "C" {

Gpu* emulated_gpu() { return &gpu; }

// `bounds` holds each buffer's first address and the one past its end.
void set_buffers(const std::uintptr_t* bounds, int count) {
  memory.clear();
  opted_in.clear();
  for (int at = 0; at < count; ++at) memory.push_back({bounds[2 * at], bounds[2 * at + 1]});
}

// What the kernels have read and written of a buffer since `set_buffers`.
std::uint64_t bytes_moved(int buffer) { return memory.at(buffer).bytes_moved; }

// `matrix` is 'A', 'B' or 'C' of mma, 'L' for ldmatrix, or 'T' for ldmatrix.trans.
emulator::Element fragment_element(char matrix, int lane, int value, int per_word) {
  if (matrix == 'A') return emulator::a_element(lane, value, per_word);
  if (matrix == 'B') return emulator::b_element(lane, value, per_word);
  if (matrix == 'C') return emulator::c_element(lane, value);
  return emulator::loaded_element(lane, value, matrix == 'T');
}

}  // extern "C"
#pragma GCC visibility pop
