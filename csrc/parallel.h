// Independent tasks, shared among the threads of the process's OpenMP pool.
#pragma once

#include "types.h"

namespace moefuse {

constexpr int max_threads = 256;

// False if the compiler had no OpenMP, in which case every task runs on the calling thread.
extern const bool is_threaded;

void run_tasks(Index count, int threads, void (*run)(const void*, Index, int), const void* context);

// Calls `task(index, worker)` once for each index below `count`. No two tasks run at once with the
// same `worker`, which is below `threads`. A task must not throw.
template <class Task>
void parallel_for(Index count, int threads, const Task& task) {
  const auto run = [](const void* context, Index index, int worker) {
    (*static_cast<const Task*>(context))(index, worker);
  };
  run_tasks(count, threads, run, &task);
}

}  // namespace moefuse
