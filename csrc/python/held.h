// Tensors whose addresses the core keeps from one call to the next. Holding their storages keeps
// those addresses valid even if a tensor is given other memory, unless a storage is resized.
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
      for (nb::handle item : nb::borrow<nb::tuple>(value)) add(item);
    } else if (nb::isinstance(value, torch().tensor)) {
      const nb::object storage = storage_of(value);
      held_.push_back({storage, Memory::of(storage)});
    }
  }

  bool are_allocated() const {
    return std::ranges::all_of(
        held_, [](const Held& each) { return Memory::of(each.storage) == each.memory; });
  }

 private:
  struct Held {
    nb::object storage;
    Memory memory;
  };
  std::vector<Held> held_;
};

}  // namespace moefuse
