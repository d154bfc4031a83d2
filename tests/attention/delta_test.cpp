// The gated delta rule against its recurrence, in float64.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>

#include "foveal/ops.hpp"
#include "support/array.hpp"
#include "support/errors.hpp"
#include "support/mirror.hpp"

namespace foveal::test {
namespace {

struct Case {
  int64_t batch, key_heads, heads, tokens, size, value_size;
  DType dtype = DType::kFloat32;
  Strides strides = Strides::kRowMajor;
  bool normalize = true;
};

class Rule {
 public:
  explicit Rule(const Case& given) : given_(given) {
    const double spread = given.normalize ? 1 : 1 / std::sqrt(static_cast<double>(given.size));
    for (int64_t entry = 0; entry < given.batch; ++entry) {
      for (int64_t head = 0; head < given.heads; ++head) {
        for (int64_t token = 0; token < given.tokens; ++token) {
          // From heads that hardly forget to those that forget at once.
          log_decay_.set({entry, head, token}, -uniform() * std::pow(30.0, head % 4 - 2));
          beta_.set({entry, head, token}, uniform());
          fill(v_, entry, head, token, 1);
          if (head >= given.key_heads) continue;
          fill(q_, entry, head, token, spread);
          fill(k_, entry, head, token, spread);
        }
        for (int64_t row = 0; row < given.size; ++row) fill(state_, entry, head, row, 1);
      }
    }
  }

  void check(double bound) {
    std::vector<std::vector<double>> states(given_.batch * given_.heads);
    for (int64_t index = 0; auto& state : states) state = matrix(state_, index++);
    Mirror mirror;
    gated_delta_rule({mirror(*q_), mirror(*k_), mirror(*v_), mirror(*log_decay_), mirror(*beta_),
                      mirror(*state_), mirror(*out_)},
                     {.normalize = given_.normalize});
    mirror.fetch();
    for (int64_t index = 0; std::vector<double>& state : states) {
      EXPECT_LT(error(matrix(out_, index), recur(index, state)), bound);
      EXPECT_LT(error(matrix(state_, index++), state), 1e-5);
    }
  }

 private:
  double uniform() { return std::uniform_real_distribution()(random_); }
  void fill(Array& array, int64_t entry, int64_t head, int64_t row, double spread) {
    for (int64_t index = 0; index < (*array).shape[3]; ++index) {
      array.set({entry, head, row, index}, spread * (2 * uniform() - 1));
    }
  }

  /// For the `index`th of all the batch's value heads.
  std::vector<double> matrix(const Array& array, int64_t index) const {
    const auto& shape = (*array).shape;
    const int64_t head = index % given_.heads / (given_.heads / shape[1]);
    std::vector<double> values(shape[2] * shape[3]);
    for (int64_t place = 0; place < std::ssize(values); ++place) {
      values[place] = array.get({index / given_.heads, head, place / shape[3], place % shape[3]});
    }
    return values;
  }

  std::vector<double> recur(int64_t index, std::vector<double>& state) const {
    const int64_t size = given_.size;
    const int64_t columns = given_.value_size;
    const std::vector<double> q = matrix(q_, index);
    const std::vector<double> k = matrix(k_, index);
    std::vector<double> out = matrix(v_, index);
    for (int64_t token = 0; token < given_.tokens; ++token) {
      const auto unit = [&](const std::vector<double>& all) {
        std::vector<double> own(all.begin() + token * size, all.begin() + (token + 1) * size);
        const double squares = std::inner_product(own.begin(), own.end(), own.begin(), 1e-6);
        for (double& value : own) value /= given_.normalize ? std::sqrt(squares) : 1;
        return own;
      };
      const auto times_state = [&](const std::vector<double>& vector, int64_t column) {
        double sum = 0;
        for (int64_t row = 0; row < size; ++row) sum += vector[row] * state[row * columns + column];
        return sum;
      };
      const std::initializer_list<int64_t> place{index / given_.heads, index % given_.heads, token};
      const double decay = std::exp(log_decay_.get(place));
      for (double& value : state) value *= decay;
      const std::vector<double> key = unit(k);
      const std::vector<double> query = unit(q);
      for (int64_t column = 0; column < columns; ++column) {
        double& value = out[token * columns + column];
        const double change = beta_.get(place) * (value - times_state(key, column));
        for (int64_t row = 0; row < size; ++row) state[row * columns + column] += key[row] * change;
        value = times_state(query, column) / std::sqrt(static_cast<double>(size));
      }
    }
    return out;
  }

  static double error(const std::vector<double>& got, const std::vector<double>& wanted) {
    double difference = 0;
    double size = 1e-30;
    for (size_t index = 0; index < got.size(); ++index) {
      difference += std::pow(got[index] - wanted[index], 2);
      size += std::pow(wanted[index], 2);
    }
    return std::sqrt(difference / size);
  }

  Array rows(int64_t heads, int64_t size) const {
    return {given_.dtype, {given_.batch, heads, given_.tokens, size}, given_.strides};
  }
  Array gates() const { return {given_.dtype, {given_.batch, given_.heads, given_.tokens}}; }

  Case given_;
  std::mt19937 random_{1};
  Array q_ = rows(given_.key_heads, given_.size), k_ = rows(given_.key_heads, given_.size);
  Array v_ = rows(given_.heads, given_.value_size), out_ = rows(given_.heads, given_.value_size);
  Array log_decay_ = gates(), beta_ = gates();
  Array state_{DType::kFloat32,
               {given_.batch, given_.heads, given_.size, given_.value_size},
               given_.strides};
};

TEST(DeltaRule, MatchesItsRecurrence) {
  using enum Strides;
  Rule({1, 2, 4, 150, 128, 128}).check(1e-5);
  Rule({3, 1, 4, 1, 64, 32}).check(1e-5);
  Rule({1, 1, 1, 0, 8, 8}).check(1e-5);
  Rule({1, 1, 1, 20, 256, 256, DType::kFloat32, kPermuted}).check(1e-5);
  Rule({2, 3, 3, 65, 21, 7, DType::kFloat32, kScattered, false}).check(1e-5);
  Rule({2, 2, 4, 64, 40, 48, DType::kFloat16, kSliced}).check(1e-3);
  Rule({1, 2, 4, 70, 32, 20, DType::kBfloat16, kPermuted}).check(5e-3);
}

TEST(DeltaRule, MistakesAreNamed) {
  const Array x(DType::kFloat32, {1, 2, 4, 4});
  const Array gate(DType::kFloat32, {1, 2, 4});
  const Array state(DType::kFloat32, {1, 2, 4, 4});
  EXPECT_TRUE(refuses([&] { gated_delta_rule({*x, *x, *x, *gate, *x, *state, *x}); },
                      {"beta", "[batch, heads, tokens]"}));
  EXPECT_TRUE(
      refuses([&] { gated_delta_rule({*x, *x, *x, *gate, *gate, *state, *x}); }, {"out overlaps"}));
}

}  // namespace
}  // namespace foveal::test
