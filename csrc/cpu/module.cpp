// gridlstm._cpu: the Python bindings. They take addresses and sizes, and trust them;
// gridlstm/_cpu_kernels.py is the only caller.
#include "../common/keywords.h"
#include "problem.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace gridlstm {

namespace portable {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

namespace {

// The kernels that this CPU can run, fastest first.
py::dict instruction_sets() {
  py::dict found;
  const auto add = [&](const char* name, const Kernels& kernels) {
    found[name] = py::cast(&kernels, py::return_value_policy::reference);
  };
#if defined(GRIDLSTM_X86)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f")) add("avx512", avx512::kernels);
    add("avx2", avx2::kernels);
  }
#endif
  add("portable", portable::kernels);
  return found;
}

void matmul(const Kernels& kernels, std::uintptr_t workspace, int threads,
            const py::kwargs& given) {
  Matmul p;
  GRIDLSTM_READ(m), GRIDLSTM_READ(n), GRIDLSTM_READ(k), GRIDLSTM_READ(c), GRIDLSTM_READ(c_stride);
  read(given, "a", p.a.data), read(given, "b", p.b.data);
  read(given, "a_row_stride", p.a.row_stride), read(given, "a_col_stride", p.a.col_stride);
  read(given, "b_row_stride", p.b.row_stride), read(given, "b_col_stride", p.b.col_stride);
  const py::gil_scoped_release unlocked;
  kernels.matmul(p, reinterpret_cast<float*>(workspace), threads);
}

template <typename Problem>
void bind_passes(py::module_& module, const char* name) {
  using Own = Passes<Problem>;
  const auto runner = [](auto pass) {
    return [pass](const Own& passes, std::uintptr_t workspace, int threads, const py::kwargs& given) {
      Problem p;
      read_problem(given, p);
      const py::gil_scoped_release unlocked;
      (passes.*pass)(p, reinterpret_cast<float*>(workspace), threads);
    };
  };
  py::class_<Own>(module, name, py::module_local())
      .def("workspace",
           [](const Own& passes, int threads, const py::kwargs& given) {
             Problem p;
             read_problem(given, p);
             return passes.workspace(p, threads);
           })
      .def("forward", runner(&Own::forward))
      .def("backward", runner(&Own::backward));
}

// Only a hint: where the system has no huge pages, nothing changes.
void prefer_huge_pages([[maybe_unused]] std::uintptr_t address,
                       [[maybe_unused]] std::uintptr_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const std::uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const std::uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace
}  // namespace gridlstm

PYBIND11_MODULE(_cpu, module) {
  using namespace gridlstm;
  bind_passes<Sweep>(module, "SweepPasses");
  bind_passes<Scan>(module, "ScanPasses");
  bind_passes<Attention>(module, "AttentionPasses");
  py::class_<Kernels>(module, "Kernels", py::module_local())
      .def("matmul_workspace",
           [](const Kernels& kernels, int threads) { return kernels.matmul_workspace(threads); })
      .def("matmul", &matmul)
      .def_readonly("sweep", &Kernels::sweep)
      .def_readonly("scan", &Kernels::scan)
      .def_readonly("attention", &Kernels::attention);
  module.def("instruction_sets", &instruction_sets);
  module.def("prefer_huge_pages", &prefer_huge_pages);
#if defined(_OPENMP)
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
}
