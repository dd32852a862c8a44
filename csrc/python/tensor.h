// A torch.Tensor's memory, reached through its Python attributes so that no torch ABI is linked.
// That takes a fraction of the time of a DLPack exchange.
#pragma once

#include <nanobind/nanobind.h>

#include <string>

#include "types.h"

namespace moefuse {

namespace nb = nanobind;

// Looked up once, when the module is imported, and never released.
struct Torch {
  static nb::handle attribute(const char* name) {
    return nb::getattr(nb::module_::import_("torch"), name).release();
  }
  static nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

  nb::handle tensor = attribute("Tensor"), get_num_threads = attribute("get_num_threads");
  nb::handle float16 = attribute("float16"), bfloat16 = attribute("bfloat16");
  nb::handle float32 = attribute("float32"), uint8 = attribute("uint8");
  nb::handle int32 = attribute("int32"), int64 = attribute("int64");
  nb::handle data_ptr = interned("data_ptr"), dtype = interned("dtype"), numel = interned("numel");
  nb::handle is_contiguous = interned("is_contiguous"), is_cpu = interned("is_cpu");
};

inline const Torch& torch() {
  static const Torch names;
  return names;
}

inline Byte* address_of(nb::handle tensor) {
  return reinterpret_cast<Byte*>(nb::cast<std::uintptr_t>(tensor.attr(torch().data_ptr)()));
}

// Each accessor checks the type and the number of elements that its caller will touch.
class Tensor {
 public:
  Tensor(const char* name, nb::handle tensor) : name_(name) {
    if (!nb::isinstance(tensor, torch().tensor)) fail<nb::type_error>("be a tensor");
    if (!tensor.attr(torch().is_cpu).is(Py_True) ||
        !tensor.attr(torch().is_contiguous)().is(Py_True)) {
      fail<nb::value_error>("be contiguous and on the CPU");
    }
    dtype_ = tensor.attr(torch().dtype);
    size_ = nb::cast<Index>(tensor.attr(torch().numel)());
    data_ = address_of(tensor);
    if (size_ && !data_) fail<nb::value_error>("have storage");
  }

  Index size() const { return size_; }

  Index rows_of(Index columns) const {
    if (columns <= 0 || size_ % columns) {
      fail<nb::value_error>("hold whole rows of " + std::to_string(columns) + " elements");
    }
    return size_ / columns;
  }

  Byte* bytes(Index rows, Index columns) const { return typed(torch().uint8, rows, columns); }

  float* float32(Index rows, Index columns) const {
    return reinterpret_cast<float*>(typed(torch().float32, rows, columns));
  }

  std::int32_t* int32(Index rows, Index columns) const {
    return reinterpret_cast<std::int32_t*>(typed(torch().int32, rows, columns));
  }

  Byte* floats(Element type, Index rows, Index columns) const {
    if (float_type() != type) fail<nb::type_error>("have the type that the layout names");
    return sized(rows, columns);
  }

  Input input(Index rows, Index columns) const { return {sized(rows, columns), float_type()}; }
  Output output(Index rows, Index columns) const { return {sized(rows, columns), float_type()}; }

  Indices indices() const {
    const bool is_wide = dtype_.is(torch().int64);
    if (!is_wide && !dtype_.is(torch().int32)) fail<nb::type_error>("be int32 or int64");
    if (!size_) fail<nb::value_error>("not be empty");
    return {data_, size_, is_wide};
  }

 private:
  template <nb::builtin_exception (*error)(const char*)>
  [[noreturn]] void fail(const std::string& duty) const {
    throw error((std::string(name_) + " must " + duty).c_str());
  }

  Byte* sized(Index rows, Index columns) const {
    if (rows_of(columns) != rows) {
      fail<nb::value_error>("hold " + std::to_string(rows) + " x " + std::to_string(columns) +
                            " elements, not " + std::to_string(size_));
    }
    return data_;
  }

  Byte* typed(nb::handle dtype, Index rows, Index columns) const {
    if (!dtype_.is(dtype)) fail<nb::type_error>(std::string("be ") + nb::str(dtype).c_str());
    return sized(rows, columns);
  }

  Element float_type() const {
    if (dtype_.is(torch().float32)) return Element::float32;
    if (dtype_.is(torch().bfloat16)) return Element::bfloat16;
    if (!dtype_.is(torch().float16)) fail<nb::type_error>("be float32, bfloat16 or float16");
    return Element::float16;
  }

  const char* name_;
  nb::object dtype_;
  Index size_;
  Byte* data_;
};

}  // namespace moefuse
