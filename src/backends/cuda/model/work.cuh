// What the kernels of GEMM and GEMV share: their jobs and their epilogues.
#pragma once

#include "backends/cuda/grids.cuh"
#include "backends/cuda/model/weights.cuh"

namespace foveal::cuda {

FOVEAL_DEVICE float after_epilogue(const GemmArguments& given, float sum, const float* out) {
  using gpu::Epilogue;
  switch (given.epilogue) {
    case Epilogue::kStore: return sum;
    case Epilogue::kAdd: return *out + sum;
    case Epilogue::kMultiply: return *out * sum;
    case Epilogue::kMultiplyClamped:
      return *out * ((fabsf(sum) > given.limit ? copysignf(given.limit, sum) : sum) + given.shift);
    case Epilogue::kGelu: return gelu(sum);
    case Epilogue::kExactGelu: return sum * erfcf(-0.707106781F * sum) / 2;
    default:
      if (given.epilogue == Epilogue::kClampedSilu && sum > given.limit) sum = given.limit;
      return sum * sigmoid(given.slope * sum);
  }
}

/// A block's share. Neighbouring blocks have the same weights, which the cache then holds for both.
class Work {
 public:
  FOVEAL_DEVICE Work(const GemmArguments& given, int job_rows)
      : given_(given),
        job_(job_of(given, job_rows)),
        matrix(given.members ? given.members[job_.member] : given.matrix) {}

  FOVEAL_DEVICE int rows() const { return job_.rows; }
  FOVEAL_DEVICE int first_strip(int strips) const {
    return static_cast<int>(block_index() / given_.job_count) * strips;
  }

  /// Rows past the job's last repeat it.
  FOVEAL_DEVICE std::byte* input(int place) const {
    const int row = job_.first_row + (place < job_.rows ? place : job_.rows - 1);
    return given_.order ? row_of(given_.x, 0, 0, given_.order[row] / given_.choices_per_input)
                        : row_of(given_.x, 0, job_.member, row);
  }

  FOVEAL_DEVICE void finish(int place, int output, float sum) const {
    if (place >= job_.rows || output >= matrix.outputs) return;
    const int row = job_.first_row + place;
    float* out = &as<float>(given_.order ? row_of(given_.out, 0, 0, given_.order[row])
                                         : row_of(given_.out, 0, job_.member, row)) +
                 output;
    *out = after_epilogue(given_, sum * matrix.factor + matrix.biases[output], out);
  }

 private:
  FOVEAL_DEVICE static Job job_of(const GemmArguments& given, int job_rows) {
    const auto number = static_cast<int>(block_index() % given.job_count);
    if (given.jobs) return given.jobs[number];
    const int each = (given.rows + job_rows - 1) / job_rows;
    const int left = given.rows - number % each * job_rows;
    return {number / each, given.rows - left, left < job_rows ? left : job_rows};
  }

  const GemmArguments& given_;
  Job job_;

 public:
  const Matrix& matrix;
};

}  // namespace foveal::cuda
