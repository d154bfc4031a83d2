// The encoder from C and C++. The Python suite holds its families to sentence-transformers.
#include <gtest/gtest.h>

#include <numeric>

#include "engine/tiny_model.hpp"
#include "foveal/encoder.h"
#include "foveal/encoder.hpp"
#include "support/errors.hpp"

namespace foveal {
namespace {

using TinyEncoder = test::TinyModel;

TEST_F(TinyEncoder, AnAnswerIsTheDifferenceOfTwoLogits) {
  const std::vector<int64_t> tokens{3, 1, 4, 1, 5};
  Engine engine(folder);
  const std::vector<float> logits = engine.logits(tokens);
  const float* last = &logits[logits.size() - engine.info().vocabulary];
  Encoder encoder(folder, {.classify = true, .yes_and_no = {{7, 9}}, .exact = true});
  EXPECT_NEAR(encoder.encode(std::array{EncoderText{tokens}})[0], last[7] - last[9], 1e-4);
}

TEST_F(TinyEncoder, CGivesTheSameBitsInABatchAsEachTextHasAlone) {
  std::vector<int64_t> tokens(40);
  std::iota(tokens.begin(), tokens.end(), 0);
  std::vector<foveal_encoder_text> texts(300);
  std::vector<const foveal_encoder_text*> pointers;
  for (foveal_encoder_text& text : texts) {
    text = {sizeof(text), tokens.data(), pointers.size() % 41};
    pointers.push_back(&text);
  }
  foveal_encoder* encoder = nullptr;
  ASSERT_EQ(foveal_encoder_create(foveal::to_utf8(folder).c_str(), nullptr, &encoder), FOVEAL_OK);
  foveal_encoder_facts facts{sizeof(facts)};
  ASSERT_EQ(foveal_encoder_info(encoder, &facts), FOVEAL_OK);
  std::vector<float> vectors(texts.size() * facts.vector_size);
  EXPECT_EQ(foveal_encoder_encode(encoder, pointers.data(), texts.size(), vectors.data()),
            FOVEAL_OK);
  foveal_encoder_destroy(encoder);

  Encoder alone(folder);
  for (const int64_t index : {0, 1, 40, 299}) {
    const auto first = vectors.begin() + index * facts.vector_size;
    EXPECT_EQ(alone.encode(std::array{EncoderText{{tokens.begin(), tokens.begin() + index % 41}}}),
              std::vector(first, first + facts.vector_size));
  }
}

TEST_F(TinyEncoder, WrongTextsAreNamed) {
  Encoder encoder(folder, {.context = 3});
  const auto encoding = [&](const EncoderText& text) {
    return [&encoder, text] { encoder.encode({&text, 1}); };
  };
  EXPECT_TRUE(test::refuses(encoding({{1, 2, 3, 4}}), {"4 tokens", "only 3"}));
  EXPECT_TRUE(test::refuses(encoding({{-1}}), {"token id -1"}));
  EXPECT_TRUE(test::refuses(encoding({{1}, 2}), {"second_tokens"}));
}

}  // namespace
}  // namespace foveal
