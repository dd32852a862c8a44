// Tensors whose addresses the core keeps from one call to the next. Holding their storages keeps
// those addresses valid even if a tensor is given other memory.
#pragma once

#include <algorithm>
#include <vector>

#include "python/tensor.h"

namespace moefuse {

class HeldTensors {
 public:
  // Every tensor in a nest of tuples.
  void add(nb::handle value) {
    if (nb::isinstance<nb::tuple>(value)) {
      for (nb::handle item : value) add(item);
    } else if (nb::isinstance(value, torch().tensor)) {
      held_.push_back({nb::borrow(value), value.attr("untyped_storage")(), address_of(value)});
    }
  }

  // Casting a module gives the same object other memory.
  bool are_in_place() const {
    return std::ranges::all_of(
        held_, [](const Held& each) { return address_of(each.tensor) == each.address; });
  }

 private:
  struct Held {
    nb::object tensor, storage;
    const Byte* address;
  };
  std::vector<Held> held_;
};

}  // namespace moefuse
