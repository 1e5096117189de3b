// Defines how the bindings hand *params*, a struct of sizes and buffers, to a kernel.
//
// The caller owns every buffer and has checked every size. A buffer's elements are `Stored` unless
// another type is given, and a null pointer marks an absent buffer. Each struct has a `read_params`
// beside it, which lists its fields, so the bindings need to know no op.
#pragma once

#include <cstdint>
#include <cstring>

namespace gridlstm {

using Index = std::int64_t;

// Reads the keyword arguments of a call. It keeps Python's headers out of the kernels' sources.
class Keywords {
 public:
  virtual void read(const char* name, Index& field) const = 0;
  virtual void read(const char* name, int& field) const = 0;
  virtual void read(const char* name, unsigned& field) const = 0;
  virtual void read(const char* name, bool& field) const = 0;
  virtual void read(const char* name, float& field) const = 0;

  // A buffer arrives as its address, and is null when left out.
  template <typename T>
  void read(const char* name, T*& field) const {
    field = reinterpret_cast<T*>(address(name));
  }

 protected:
  ~Keywords() = default;
  virtual std::uintptr_t address(const char* name) const = 0;
};

// Fills a field of `p` from the keyword of its name in `keywords`.
#define GRIDLSTM_READ(field) keywords.read(#field, p.field)

// Holds the params of any kernel. Its functions are always inlined: the linker would keep one copy
// of each, which might have been compiled for instructions that the running CPU lacks.
class AnyParams {
 public:
  template <typename Params>
  __attribute__((always_inline)) void read(const Keywords& keywords) {
    static_assert(sizeof(Params) <= sizeof bytes_, "these params need a larger AnyParams");
    Params p{};
    read_params(keywords, p);
    std::memcpy(bytes_, &p, sizeof p);
  }

  template <typename Params>
  __attribute__((always_inline)) Params as() const {
    Params p;
    std::memcpy(&p, bytes_, sizeof p);
    return p;
  }

 private:
  unsigned char bytes_[512];
};

// What the bindings know of every kernel. Python calls it by `name`, and chooses among those of one
// name with the keyword `cell`.
struct Binding {
  const char* name;
  const char* cell;  // null unless the kernel is built for several cells
  void (*read)(const Keywords&, AnyParams&);
};

}  // namespace gridlstm
