// What a call runs on.
#pragma once

#include "kernels.h"
#include "scratch.h"
#include "threads/thread_pool.h"

namespace moefuse {

struct Processor {
  const Kernels& kernels;
  ThreadPool& pool;
  Scratch& scratch;
};

}  // namespace moefuse
