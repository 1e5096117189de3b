// Reads Python's keyword arguments, and finds the kernel that they ask for. Only the two modules
// include this.
#pragma once

#include <pybind11/pybind11.h>

#include <set>
#include <string>
#include <vector>

#include "params.h"

namespace gridlstm {

namespace py = pybind11;

class PythonKeywords final : public Keywords {
 public:
  explicit PythonKeywords(const py::kwargs& arguments) : arguments_(arguments) {}

  using Keywords::read;
  void read(const char* name, Index& field) const override { field = get<Index>(name); }
  void read(const char* name, int& field) const override { field = get<int>(name); }
  void read(const char* name, unsigned& field) const override { field = get<unsigned>(name); }
  void read(const char* name, bool& field) const override { field = get<bool>(name); }
  void read(const char* name, float& field) const override { field = get<float>(name); }

  template <typename T>
  T get(const char* name) const {
    return arguments_[name].template cast<T>();
  }

 private:
  std::uintptr_t address(const char* name) const override {
    return arguments_.contains(name) ? get<std::uintptr_t>(name) : 0;
  }

  const py::kwargs& arguments_;
};

template <typename Kernel>
std::set<std::string> names_of(const std::vector<Kernel>& kernels) {
  std::set<std::string> names;
  for (const Kernel& kernel : kernels) names.insert(kernel.name);
  return names;
}

// Finds the kernel of this name, for the cell that the keywords name if it has cells.
template <typename Kernel>
const Kernel& find_kernel(const std::vector<Kernel>& kernels, const std::string& name,
                          const PythonKeywords& keywords) {
  std::string cell, other_cells;
  for (const Kernel& kernel : kernels) {
    if (kernel.name != name) continue;
    if (!kernel.cell) return kernel;
    cell = keywords.get<std::string>("cell");
    if (kernel.cell == cell) return kernel;
    other_cells += std::string(other_cells.empty() ? "'" : " or '") + kernel.cell + "'";
  }
  if (other_cells.empty()) {
    throw py::value_error(name + " has no kernel in this precision. Params may set tf32 only if " +
                          "kernels.cu adds their kernels for it");
  }
  throw py::value_error("the cell of " + name + " must be " + other_cells + "; got '" + cell + "'");
}

}  // namespace gridlstm
