// A tensor [tokens, heads, width] whose last axis is dense.
#pragma once

#include "ptx.cuh"

struct HeadTensor {
  const uint8* data;
  int64 token_bytes;
  int64 head_bytes;

  const uint8* at(int token, int head) const {
    return data + token * token_bytes + head * head_bytes;
  }
};
