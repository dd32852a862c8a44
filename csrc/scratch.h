// Uninitialized memory for one call. What a layer gives back, the next takes again while it is
// still mapped and cached; from malloc, large buffers would be faulted in anew each time.
#pragma once

#include <memory>
#include <new>
#include <vector>

#include "types.h"

namespace moefuse {

// Only a pool's leader takes and gives back.
class Scratch {
  static constexpr std::align_val_t alignment{64};

  struct Block {
    explicit Block(std::size_t size) : size(size), data(operator new(size, alignment)) {}
    Block(const Block&) = delete;
    ~Block() { operator delete(data, alignment); }

    const std::size_t size;
    void* const data;
    bool is_taken = false;
  };

  struct GiveBack {
    Block* block;
    void operator()(const void*) const { block->is_taken = false; }
  };

 public:
  template <class Value>
  using Buffer = std::unique_ptr<Value[], GiveBack>;

  template <class Value>
  Buffer<Value> take(Index count) {
    const std::size_t size = count * sizeof(Value);
    Block* best = nullptr;
    for (const auto& block : blocks_) {
      const bool fits = !block->is_taken && block->size >= size;
      if (fits && (!best || block->size < best->size)) best = block.get();
    }
    if (!best) best = blocks_.emplace_back(std::make_unique<Block>(size)).get();
    best->is_taken = true;
    return {static_cast<Value*>(best->data), GiveBack{best}};
  }

 private:
  std::vector<std::unique_ptr<Block>> blocks_;
};

}  // namespace moefuse
