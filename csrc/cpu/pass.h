// Makes a *pass*, one kernel forward or backward, known to the bindings. It is a class with:
//
//   Params                        its params, which have a `read_params`
//   packed_size(p)                floats that its packed weights take
//   pack(p, packed, threads)      packs them, which Python does once for weights that stay the same
//   workspace_size(p, threads)    floats of scratch memory
//   Pass(p, resources).run()      does the work
#pragma once

#include "threads.h"

namespace gridlstm::GRIDLSTM_ISA {

// The base of a pass that has no weights to pack, and needs no workspace.
template <typename PassParams>
struct PlainPass {
  using Params = PassParams;

  static Index packed_size(const Params&) { return 0; }
  static Index workspace_size(const Params&, int /*threads*/) { return 0; }
  static void pack(const Params&, float* /*packed*/, int /*threads*/) {}

  PlainPass(const Params& params, const Resources& resources)
      : p(params), threads(resources.threads) {}

  const Params p;
  const int threads;
};

// Python calls it by `name`, and with the keyword `cell` if it has one.
template <typename PassClass>
void add_pass(Kernels& kernels, const char* name, const char* cell = nullptr) {
  using Params = typename PassClass::Params;
  Pass pass;
  pass.name = name, pass.cell = cell;
  pass.read = [](const Keywords& keywords, AnyParams& p) { p.read<Params>(keywords); };
  pass.packed_size = [](const AnyParams& p) { return PassClass::packed_size(p.as<Params>()); };
  pass.workspace_size = [](const AnyParams& p, int threads) {
    return PassClass::workspace_size(p.as<Params>(), threads);
  };
  pass.pack = [](const AnyParams& p, float* packed, int threads) {
    PassClass::pack(p.as<Params>(), packed, threads);
  };
  pass.run = [](const AnyParams& p, const Resources& resources) {
    PassClass(p.as<Params>(), resources).run();
  };
  add_entry_points(kernels, pass);
}

}  // namespace gridlstm::GRIDLSTM_ISA
