// What a call runs on.
#pragma once

#include "kernels.h"
#include "scratch.h"
#include "team.h"

namespace moefuse {

struct Processor {
  const Kernels& kernels;
  Team& team;
  Scratch& scratch;
};

}  // namespace moefuse
