#pragma once

#include <gtest/gtest.h>

#include <string_view>

#include "foveal/error.hpp"

namespace foveal::test {

/// Does `call` throw an Error whose message holds all of `words`?
template <class Call>
testing::AssertionResult refuses(const Call& call, std::initializer_list<std::string_view> words) {
  try {
    call();
  } catch (const Error& error) {
    for (const std::string_view word : words) {
      if (std::string_view(error.what()).find(word) == std::string_view::npos) {
        return testing::AssertionFailure() << "'" << word << "' is not in: " << error.what();
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace foveal::test
