// gridlstm._cpu: the Python bindings. They take addresses and sizes, and trust them;
// gridlstm/_backends/cpu.py is the only caller.
#include "../common/keywords.h"
#include "interface.h"
#include "processor.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace gridlstm {

namespace portable {
void add_ops(Kernels& kernels);
}
namespace neon {
void add_ops(Kernels& kernels);
}
namespace avx2 {
void add_ops(Kernels& kernels);
}
namespace avx512 {
void add_ops(Kernels& kernels);
}
namespace avx512_bf16 {
void add_ops(Kernels& kernels);
}

struct Kernels {
  std::vector<Pass> passes;
};

void add_entry_points(Kernels& kernels, const Pass& pass) { kernels.passes.push_back(pass); }

namespace {

using AddOps = void (*)(Kernels&);

Kernels build(AddOps add_ops) {
  Kernels kernels;
  add_ops(kernels);
  return kernels;
}

// The instruction sets that this CPU can run, fastest first, each with its builds by dtype.
py::dict instruction_sets() {
  py::dict usable;
  const auto add = [&](const char* name, AddOps add_ops) {
    usable[name] = py::dict(py::arg("float32") = build(add_ops));
  };
#if defined(__x86_64__)
  const Processor processor = this_processor();
#if defined(GRIDLSTM_WITH_BFLOAT16)
  if (processor.avx512_bf16) {
    // Intel's recent ones are reported to multiply bfloat16 vectors slower than float32 ones.
    if (!processor.amd) add("avx512", avx512::add_ops);
    add("avx512_bf16", avx512::add_ops);
    usable["avx512_bf16"]["bfloat16"] = build(avx512_bf16::add_ops);
  }
#endif
  if (processor.avx512) add("avx512", avx512::add_ops);
  if (processor.avx2) add("avx2", avx2::add_ops);
#elif defined(__aarch64__)
  add("neon", neon::add_ops);
#endif
  add("portable", portable::add_ops);
  return usable;
}

using Address = std::uintptr_t;
using Unlocked = py::call_guard<py::gil_scoped_release>;

float* floats(Address address) { return reinterpret_cast<float*>(address); }

// A pass with its params.
struct Launch {
  Launch(const Pass& pass, int threads, const Keywords& keywords) : pass(pass), threads(threads) {
    pass.read(keywords, params);
  }

  Index packed_size() const { return pass.packed_size(params); }
  Index workspace_size() const { return pass.workspace_size(params, threads); }
  void pack(Address packed) const { pass.pack(params, floats(packed), threads); }
  void run(Address packed, Address workspace) const {
    pass.run(params, {floats(packed), floats(workspace), threads});
  }

  Pass pass;
  int threads;
  AnyParams params;
};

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
  py::class_<Launch>(module, "Launch", py::module_local())
      .def_property_readonly("packed_size", &Launch::packed_size)
      .def_property_readonly("workspace_size", &Launch::workspace_size)
      .def("pack", &Launch::pack, Unlocked())
      .def("run", &Launch::run, Unlocked());
  // Every build has the same passes, and each name becomes a method.
  py::class_<Kernels> methods(module, "Kernels", py::module_local());
  for (const std::string& name : names_of(build(portable::add_ops).passes)) {
    methods.def(name.c_str(),
                [name](const Kernels& kernels, int threads, const py::kwargs& arguments) {
                  const PythonKeywords keywords(arguments);
                  return Launch(find_kernel(kernels.passes, name, keywords), threads, keywords);
                });
  }
  module.def("instruction_sets", &instruction_sets);
  module.def("prefer_huge_pages", &prefer_huge_pages);
  module.def("set_parallel_for",
             [](Address address) { parallel_for = reinterpret_cast<ParallelFor>(address); });
}
