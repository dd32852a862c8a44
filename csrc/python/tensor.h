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
  nb::handle untyped_storage = interned("untyped_storage");
  // Taken from the class, so that nothing but a real storage can answer.
  nb::handle storage = attribute("UntypedStorage");
  nb::handle storage_address = nb::getattr(storage, data_ptr).release();
  nb::handle storage_bytes = nb::getattr(storage, "nbytes").release();
};

inline const Torch& torch() {
  static const Torch names;
  return names;
}

inline Byte* address_of(nb::handle tensor) {
  return reinterpret_cast<Byte*>(nb::cast<std::uintptr_t>(tensor.attr(torch().data_ptr)()));
}

// The addresses that a storage owns now. Resizing it frees them, whatever its tensors still claim.
struct Memory {
  std::uintptr_t start, size;

  static Memory of(nb::handle storage) {
    return {nb::cast<std::uintptr_t>(torch().storage_address(storage)),
            nb::cast<std::uintptr_t>(torch().storage_bytes(storage))};
  }
  Index bytes_from(const Byte* address) const {
    const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(address) - start;
    return start && offset < size ? size - offset : 0;
  }
  bool operator==(const Memory&) const = default;
};

inline nb::object storage_of(nb::handle tensor) { return tensor.attr(torch().untyped_storage)(); }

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
    room_ = Memory::of(storage_of(tensor)).bytes_from(data_);
    if (size_ < 0 || size_ > room_) fail<nb::value_error>("have storage for its elements");
  }

  Index size() const { return size_; }
  Index room() const { return room_; }  // in bytes, to the end of the storage

  Index rows_of(Index columns) const {
    if (columns <= 0 || size_ % columns) {
      fail<nb::value_error>("hold whole rows of " + std::to_string(columns) + " elements");
    }
    return size_ / columns;
  }

  Byte* bytes(Index rows, Index columns) const { return typed<Byte>(torch().uint8, rows, columns); }

  float* float32(Index rows, Index columns) const {
    return typed<float>(torch().float32, rows, columns);
  }

  std::int32_t* int32(Index rows, Index columns) const {
    return typed<std::int32_t>(torch().int32, rows, columns);
  }

  Byte* floats(Element type, Index rows, Index columns) const {
    if (float_type() != type) fail<nb::type_error>("have the type that the layout names");
    return output(rows, columns).data;
  }

  Input input(Index rows, Index columns) const {
    const Output values = output(rows, columns);
    return {values.data, values.type};
  }

  Output output(Index rows, Index columns) const {
    const Element type = float_type();
    return {sized(rows, columns, bits_of(type) / 8), type};
  }

  Indices indices() const {
    const bool is_wide = dtype_.is(torch().int64);
    if (!is_wide && !dtype_.is(torch().int32)) fail<nb::type_error>("be int32 or int64");
    if (!size_) fail<nb::value_error>("not be empty");
    return {sized(1, size_, is_wide ? 8 : 4), size_, is_wide};
  }

 private:
  template <nb::builtin_exception (*error)(const char*)>
  [[noreturn]] void fail(const std::string& duty) const {
    throw error((std::string(name_) + " must " + duty).c_str());
  }

  Byte* sized(Index rows, Index columns, Index element_bytes) const {
    if (size_ > room_ / element_bytes) fail<nb::value_error>("have storage for its elements");
    if (reinterpret_cast<std::uintptr_t>(data_) % element_bytes) {
      fail<nb::value_error>("start at a multiple of its elements' size; clone it");
    }
    if (rows_of(columns) != rows) {
      fail<nb::value_error>("hold " + std::to_string(rows) + " x " + std::to_string(columns) +
                            " elements, not " + std::to_string(size_));
    }
    return data_;
  }

  template <class Value>
  Value* typed(nb::handle dtype, Index rows, Index columns) const {
    if (!dtype_.is(dtype)) fail<nb::type_error>(std::string("be ") + nb::str(dtype).c_str());
    return reinterpret_cast<Value*>(sized(rows, columns, sizeof(Value)));
  }

  Element float_type() const {
    if (dtype_.is(torch().float32)) return Element::float32;
    if (dtype_.is(torch().bfloat16)) return Element::bfloat16;
    if (!dtype_.is(torch().float16)) fail<nb::type_error>("be float32, bfloat16 or float16");
    return Element::float16;
  }

  const char* name_;
  nb::object dtype_;
  Index size_, room_;
  Byte* data_;
};

}  // namespace moefuse
