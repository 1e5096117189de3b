// gridlstm._cuda: the Python bindings. They take addresses and sizes, and trust them;
// gridlstm/_backends/cuda.py is the only caller that launches.
#include <map>

#include "../common/keywords.h"
#include "launch.h"

namespace gridlstm::cuda {
namespace {

const Launchers& launchers_in(const std::string& precision) {
  static const std::map<std::string, Launchers> by_precision = {
      {"float32", list_launchers<Precision::kFloat32>()},
      {"tf32", list_launchers<Precision::kTf32>()},
      {"float16", list_launchers<Precision::kFloat16>()},
      {"bfloat16", list_launchers<Precision::kBfloat16>()}};
  const auto entry = by_precision.find(precision);
  if (entry == by_precision.end())
    throw py::value_error("there is no precision named " + precision);
  return entry->second;
}

bool launch(const Launcher& launcher, const Keywords& keywords, const Request& request) {
  AnyParams params;
  launcher.read(keywords, params);
  const py::gil_scoped_release unlocked;
  return launcher.run(params, request);
}

// The plan that a sweep (axes = 2) or a scan (axes = 1) gets on a device with the given properties,
// and each block's share.
py::dict describe_plan(const std::string& precision, bool backward, bool may_persist,
                       const py::kwargs& arguments) {
  const PythonKeywords keywords(arguments);
  const char* name = keywords.get<int>("axes") == 1 ? "sentinel_lstm" : "grid_lstm";
  const Launcher& launcher = find_kernel(launchers_in(precision), name, keywords);
  RecurrenceSizes p;
  p.tiling = launcher.recurrence.tiling(backward, keywords.get<Index>("hidden"));
  GRIDLSTM_READ(directions), GRIDLSTM_READ(samples), GRIDLSTM_READ(rows), GRIDLSTM_READ(cols);
  const Device device{keywords.get<int>("multiprocessors"), keywords.get<int>("shared_bytes"),
                      keywords.get<bool>("cooperative")};

  const Plan plan = make_plan(p, device, may_persist);
  p.tiling.shape = plan.shape;
  const Index most_rows = ceil_div<Index>(p.samples, plan.groups) * std::min(p.rows, p.cols);
  py::list shares;
  for (int block = 0; block < plan.blocks; ++block) {
    const Share s = plan.share(block, p.tiling.tiles(), p.samples);
    const int units = p.tiling.units();
    shares.append(py::make_tuple(s.block_group, s.direction, s.first_tile * units, s.tiles * units,
                                 s.first_sample, s.samples));
  }
  using namespace py::literals;
  return py::dict(
      "persistent"_a = plan.persistent, "blocks"_a = plan.blocks,
      "threads"_a = plan.warps * kWarpLanes, "shared_bytes"_a = plan.shared_bytes,
      "shape"_a = plan.shape, "tile_units"_a = p.tiling.units(), "stages"_a = p.tiling.stages(),
      "chunks"_a = p.tiling.chunks(), "most_rounds"_a = round_count(plan, most_rows),
      "operand_bytes"_a = operand_bytes(p, plan), "slices"_a = plan.slices,
      "groups"_a = plan.groups, "windows"_a = ceil_div(p.tiling.chunks(), plan.window),
      "units_per_axis"_a = p.tiling.tiles_per_axis() * p.tiling.units(), "shares"_a = shares);
}

}  // namespace
}  // namespace gridlstm::cuda

PYBIND11_MODULE(_cuda, module) {
  using namespace gridlstm;
  using namespace gridlstm::cuda;
  // Every op has float32 kernels, and each name becomes a function.
  const Launchers& launchers = launchers_in("float32");
  for (const std::string& name : names_of(launchers)) {
    module.def(
        name.c_str(), [name](const std::string& precision, bool backward, bool may_persist,
                             int device, std::uintptr_t stream, const py::kwargs& arguments) {
          const PythonKeywords keywords(arguments);
          return launch(find_kernel(launchers_in(precision), name, keywords), keywords,
                        {backward, may_persist, device, reinterpret_cast<cudaStream_t>(stream)});
        });
  }
  const auto is_recurrence = [](const Launcher& launcher) { return launcher.recurrence.axes > 0; };
  const void* kernel =
      std::find_if(launchers.begin(), launchers.end(), is_recurrence)->recurrence.forward[0];
  module.def("probe", [kernel](int device) { probe(kernel, device); });
  module.def("describe_plan", &describe_plan);
  module.def("alpha_parts", &alpha_parts);
  module.attr("HIDDEN_MULTIPLE") = kHiddenMultiple;
  module.attr("MAX_BLOCK_GROUPS") = kMaxBlockGroups;
}
