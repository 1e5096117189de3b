// Declares the params of the kernels of spatial_attention.
// gridlstm/_ops/spatial_attention/params.py defines the buffers.
#pragma once

#include "params.h"

namespace gridlstm {

// Equations 17 and 18 of the BiGrid paper, for one word of some captions.
template <typename Stored>
struct AttentionWeightsParams {
  Index rows, cells, key_size;

  const Stored *query, *keys, *weight;
  const float* bias;
  const std::int32_t* images;
  float *scores, *alpha;  // written by forward, read by backward

  const float *d_alpha, *d_alpha_grid;  // backward only
  float* d_scores;
  Stored* d_query;
};

template <typename Stored>
void read_params(const Keywords& keywords, AttentionWeightsParams<Stored>& p) {
  GRIDLSTM_READ(rows), GRIDLSTM_READ(cells), GRIDLSTM_READ(key_size);
  GRIDLSTM_READ(query), GRIDLSTM_READ(keys), GRIDLSTM_READ(weight);
  GRIDLSTM_READ(bias), GRIDLSTM_READ(images), GRIDLSTM_READ(scores);
  GRIDLSTM_READ(alpha), GRIDLSTM_READ(d_alpha), GRIDLSTM_READ(d_alpha_grid);
  GRIDLSTM_READ(d_scores), GRIDLSTM_READ(d_query);
}

// The context that one word's attention gives.
template <typename Stored>
struct ContextParams {
  Index rows, grid_rows, grid_cols, hidden, norm_hidden;
  bool edges;
  float eps;

  const float* alpha;
  const Stored *values, *norm_weight, *norm_bias;
  const std::int32_t* images;
  float *states, *readout, *scale;

  Stored* context;  // forward only

  const Stored* d_context;  // backward only
  float* d_alpha;
};

template <typename Stored>
void read_params(const Keywords& keywords, ContextParams<Stored>& p) {
  GRIDLSTM_READ(rows), GRIDLSTM_READ(grid_rows), GRIDLSTM_READ(grid_cols);
  GRIDLSTM_READ(hidden), GRIDLSTM_READ(norm_hidden), GRIDLSTM_READ(edges);
  GRIDLSTM_READ(eps), GRIDLSTM_READ(alpha), GRIDLSTM_READ(values);
  GRIDLSTM_READ(norm_weight), GRIDLSTM_READ(norm_bias), GRIDLSTM_READ(images);
  GRIDLSTM_READ(states), GRIDLSTM_READ(readout), GRIDLSTM_READ(scale);
  GRIDLSTM_READ(context), GRIDLSTM_READ(d_context), GRIDLSTM_READ(d_alpha);
}

// The gradients of what all words' attention reads of the images. Backward only.
template <typename Stored>
struct MemoryGradientsParams {
  Index images, cells, key_size, value_size;

  const Stored *query, *keys, *weight, *d_context;
  const std::int32_t *order, *starts;
  const float *alpha, *d_scores;
  float *d_keys, *d_weight, *d_values;
};

template <typename Stored>
void read_params(const Keywords& keywords, MemoryGradientsParams<Stored>& p) {
  GRIDLSTM_READ(images), GRIDLSTM_READ(cells), GRIDLSTM_READ(key_size);
  GRIDLSTM_READ(value_size), GRIDLSTM_READ(query), GRIDLSTM_READ(keys);
  GRIDLSTM_READ(weight), GRIDLSTM_READ(d_context), GRIDLSTM_READ(order);
  GRIDLSTM_READ(starts), GRIDLSTM_READ(alpha), GRIDLSTM_READ(d_scores);
  GRIDLSTM_READ(d_keys), GRIDLSTM_READ(d_weight), GRIDLSTM_READ(d_values);
}

}  // namespace gridlstm
