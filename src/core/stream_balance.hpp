// One token of a StreamBalance, which is too small for vectors.
#pragma once

#include <cmath>

#ifdef __CUDACC__
#define FOVEAL_ANYWHERE __host__ __device__
#else
#define FOVEAL_ANYWHERE
#endif

namespace foveal {

struct TokenBalance {
  FOVEAL_ANYWHERE void run(int iterations) const {
    for (int stream = 0; stream < streams; ++stream) out[stream] = sigmoid(stream) + epsilon;
    if (count == streams) return;
    for (int from = 0; from < streams; ++from) {
      mixing(streams, from) = 2 * sigmoid(streams + from);
      const int first = (2 + from) * streams;
      float top = logit(first);
      for (int to = 1; to < streams; ++to) top = fmaxf(top, logit(first + to));
      float sum = 0;
      for (int to = 0; to < streams; ++to) sum += mixing(from, to) = expf(logit(first + to) - top);
      for (int to = 0; to < streams; ++to) mixing(from, to) = mixing(from, to) / sum + epsilon;
    }
    for (int pass = 1; pass < 2 * iterations; ++pass) {
      for (int line = 0; line < streams; ++line) {
        float* first = pass % 2 == 1 ? &mixing(0, line) : &mixing(line, 0);
        const int step = pass % 2 == 1 ? 1 : streams + 1;
        float sum = epsilon;
        for (int each = 0; each < streams * step; each += step) sum += first[each];
        for (int each = 0; each < streams * step; each += step) first[each] /= sum;
      }
    }
  }

  FOVEAL_ANYWHERE float logit(int index) const {
    return logits[index] * affine[index] + affine[count + index];
  }
  FOVEAL_ANYWHERE float sigmoid(int index) const { return 1 / (1 + expf(-logit(index))); }
  FOVEAL_ANYWHERE float& mixing(int from, int to) const {
    return out[(to + 1) * (streams + 1) + from];
  }

  const float *logits, *affine;
  float* out;
  int streams, count;
  float epsilon;
};

}  // namespace foveal
