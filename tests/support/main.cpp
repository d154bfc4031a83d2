#include <gtest/gtest.h>

#include <iostream>

#include "foveal/error.hpp"
#include "support/mirror.hpp"

int main(int count, char** arguments) {
  constexpr int kSkipped = 77;
  testing::InitGoogleTest(&count, arguments);
  try {
    std::cout << "On: " << foveal::device_name(foveal::test::device_under_test()) << '\n';
  } catch (const foveal::Error& error) {
    std::cout << "Skipped: " << error.what() << '\n';
    return kSkipped;
  }
  return RUN_ALL_TESTS();
}
