#include "engine/drafters/step_costs.hpp"

#include <gtest/gtest.h>

namespace foveal::engine {
namespace {

StepCosts after_a_prompt(int64_t rows, double seconds) {
  StepCosts costs;
  costs.observe(rows, seconds);
  for (int step = 0; step < 4; ++step) costs.observe(1, 1);
  return costs;
}

TEST(StepCosts, AColdPromptDoesNotRuleOutDrafts) {
  for (const int64_t prompt : {2, 5, 40}) {
    const StepCosts costs = after_a_prompt(prompt, 500);
    for (const int64_t rows : {2, 5, 16}) EXPECT_LT(costs.seconds(rows), rows) << prompt;
  }
}

TEST(StepCosts, APlausibleOrRepeatedSampleIsBelieved) {
  EXPECT_DOUBLE_EQ(after_a_prompt(5, 4).seconds(5), 4);
  StepCosts costs = after_a_prompt(2, 500);
  costs.observe(2, 3);
  EXPECT_DOUBLE_EQ(costs.seconds(2), 3);
}

}  // namespace
}  // namespace foveal::engine
