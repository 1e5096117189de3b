// Launches the kernels on the caller's device and stream. Nothing here synchronizes or allocates,
// so a CUDA graph can capture it. Errors become std::runtime_error.
//
// Every kernel has one argument, which holds its params. They differ from Python's in that hidden,
// key_size and value_size are multiples of kHiddenMultiple, and that every buffer whose rows have
// such a size is 16-byte aligned.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <stdexcept>
#include <string>
#include <vector>

#include "plan.h"

namespace gridlstm::cuda {

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that it is not blamed on a later call
  throw std::runtime_error(std::string(what) + " failed: " + cudaGetErrorString(status));
}

class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "finding the current GPU");
    check(cudaSetDevice(device), "selecting the GPU");
  }
  OnDevice(const OnDevice&) = delete;
  ~OnDevice() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_ = 0;
};

inline Device properties(int device) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, device), "reading the GPU's properties");
    return value;
  };
  return {attribute(cudaDevAttrMultiProcessorCount),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          attribute(cudaDevAttrCooperativeLaunch) != 0};
}

// Opts the kernel in to all the shared memory that the current device can give it. Always asking
// for the same keeps threads that launch different sizes from undoing each other's request.
inline void prepare(const void* kernel, const Device& device) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             device.shared_bytes),
        "asking for shared memory");
}

// Throws unless the driver accepts this runtime and the build has code for this GPU.
inline void probe(const void* kernel, int device) {
  const OnDevice on(device);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "loading the kernel");
  prepare(kernel, properties(device));
}

// False if the GPU cannot hold all blocks at once, as under MPS limits. Then nothing has run.
template <typename Launch>
bool launch_cooperatively(const void* kernel, Launch launch, const Device& device,
                          cudaStream_t stream) {
  const Plan& plan = launch.plan;
  const int threads = plan.warps * kWarpLanes;
  int resident = 0;
  check(
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, threads, plan.shared_bytes),
      "finding the kernel's occupancy");
  if (resident * device.multiprocessors < plan.blocks) return false;

  check(cudaMemsetAsync(launch.arrivals, 0, plan.blocks / plan.slices * sizeof(unsigned), stream),
        "clearing the counters");
  void* arguments[] = {&launch};
  const cudaError_t status = cudaLaunchCooperativeKernel(kernel, dim3(plan.blocks), dim3(threads),
                                                         arguments, plan.shared_bytes, stream);
  if (status == cudaErrorCooperativeLaunchTooLarge) {
    cudaGetLastError();
    return false;
  }
  check(status, "the cooperative launch");
  return true;
}

template <typename Argument>
void launch_plainly(const void* kernel, Argument argument, Index blocks, int warps,
                    int shared_bytes, cudaStream_t stream) {
  void* arguments[] = {&argument};
  check(cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), dim3(warps * kWarpLanes),
                         arguments, shared_bytes, stream),
        "the launch");
}

// How the params are to be run, and where.
struct Request {
  bool backward, may_persist;
  int device;
  cudaStream_t stream;
};

// The kernels of a recurrence with one cell, by shape.
struct RecurrenceKernels {
  int axes, gates, element_bytes;
  std::array<const void*, kShapes> forward, backward;

  Tiling tiling(bool is_backward, Index hidden) const {
    return {is_backward, axes, gates, static_cast<int>(hidden), element_bytes};
  }
};

// Fills in the launch's plan and steps, and runs it. Returns whether one launch did it all.
template <typename Launch>
bool run_recurrence(Launch launch, const RecurrenceSizes& sizes, const RecurrenceKernels& kernels,
                    const Request& request) {
  const int steps = static_cast<int>(step_count(request.backward, sizes.rows, sizes.cols));
  const OnDevice on(request.device);
  const Device device = properties(request.device);
  const void* kernel = nullptr;
  const auto choose_plan = [&](bool may_persist) {
    launch.plan = make_plan(sizes, device, may_persist);
    kernel = (request.backward ? kernels.backward : kernels.forward)[launch.plan.shape];
    prepare(kernel, device);
  };
  const auto as_planned = [&] {
    const Plan& plan = launch.plan;
    launch_plainly(kernel, launch, plan.blocks, plan.warps, plan.shared_bytes, request.stream);
  };

  choose_plan(request.may_persist);
  if (launch.plan.persistent) {
    launch.first_step = 0, launch.last_step = steps;
    if (launch.plan.slices == 1 || steps == 1) {  // no block waits for another
      as_planned();
      return true;
    }
    if (launch_cooperatively(kernel, launch, device, request.stream)) return true;
    choose_plan(false);
  }
  for (int step = 0; step < steps; ++step) {
    launch.first_step = step, launch.last_step = step + 1;
    as_planned();
  }
  return false;
}

// What a binding runs. `run` returns false if a recurrence took a launch for each step.
struct Launcher : Binding {
  bool (*run)(const AnyParams&, const Request&);
  RecurrenceKernels recurrence;  // zeros for other kernels
};

using Launchers = std::vector<Launcher>;

// Python calls it by `name`, and with the keyword `cell` if it has one. Launch(params, request)
// starts its kernels, forward or backward.
template <typename Params, auto Launch>
void add_launcher(Launchers& launchers, const char* name, const char* cell = nullptr,
                  const RecurrenceKernels& recurrence = {}) {
  Launcher launcher;
  launcher.name = name, launcher.cell = cell, launcher.recurrence = recurrence;
  launcher.read = [](const Keywords& keywords, AnyParams& p) { p.read<Params>(keywords); };
  launcher.run = [](const AnyParams& p, const Request& request) {
    return Launch(p.as<Params>(), request);
  };
  launchers.push_back(launcher);
}

// kernels.cu defines this once for each precision.
template <Precision P>
Launchers list_launchers();

}  // namespace gridlstm::cuda
