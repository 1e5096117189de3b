// Declares the params of the kernels of adaptive_attention.
// gridlstm/_ops/adaptive_attention/params.py defines the buffers.
#pragma once

#include "params.h"

namespace gridlstm {

// Adaptive attention, forward or backward.
template <typename Stored>
struct AdaptiveAttentionParams {
  Index images, queries, regions, key_size, value_size;

  const Stored *query, *keys, *values, *weight, *sentinel, *sentinel_key;
  const std::uint8_t* mask;
  float* alpha;  // written by forward, read by backward

  Stored* context;  // forward only

  const Stored* d_context;  // backward only
  float *d_scores, *d_query, *d_keys, *d_weight;
  Stored *d_sentinel, *d_sentinel_key;
};

template <typename Stored>
void read_params(const Keywords& keywords, AdaptiveAttentionParams<Stored>& p) {
  GRIDLSTM_READ(images), GRIDLSTM_READ(queries), GRIDLSTM_READ(regions), GRIDLSTM_READ(key_size);
  GRIDLSTM_READ(value_size), GRIDLSTM_READ(query), GRIDLSTM_READ(keys), GRIDLSTM_READ(values);
  GRIDLSTM_READ(weight), GRIDLSTM_READ(sentinel), GRIDLSTM_READ(sentinel_key), GRIDLSTM_READ(mask);
  GRIDLSTM_READ(alpha), GRIDLSTM_READ(context), GRIDLSTM_READ(d_context), GRIDLSTM_READ(d_scores);
  GRIDLSTM_READ(d_query), GRIDLSTM_READ(d_keys), GRIDLSTM_READ(d_weight);
  GRIDLSTM_READ(d_sentinel), GRIDLSTM_READ(d_sentinel_key);
}

}  // namespace gridlstm
