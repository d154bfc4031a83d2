#include "foveal/encoder.h"

#include "c/status.hpp"
#include "c/structs.hpp"
#include "core/path.hpp"
#include "foveal/encoder.hpp"

struct foveal_encoder {
  foveal::Encoder encoder;
};

namespace {

namespace c = foveal::c;

foveal::EncoderOptions encoder_options_of(const foveal_encoder_options* pointer) {
  if (pointer == nullptr) return {};
  const foveal_encoder_options given = c::sized("options", pointer);
  foveal::EncoderOptions options{.classify = given.classify,
                                 .quantize = static_cast<foveal::Quantization>(given.quantize),
                                 .exact = given.exact};
  if (given.yes_and_no) options.yes_and_no = {given.yes_and_no[0], given.yes_and_no[1]};
  if (given.context != 0) options.context = given.context;
  if (given.device) options.device = static_cast<foveal::Device>(*given.device);
  return options;
}

}  // namespace

foveal_status foveal_encoder_create(const char* model, const foveal_encoder_options* options,
                                    foveal_encoder** encoder) {
  return c::guarded([&] {
    c::present("encoder", encoder) = nullptr;
    *encoder = new foveal_encoder{foveal::Encoder(foveal::from_utf8(&c::present("model", model)),
                                                  encoder_options_of(options))};
  });
}

void foveal_encoder_destroy(foveal_encoder* encoder) { delete encoder; }

foveal_status foveal_encoder_info(const foveal_encoder* encoder, foveal_encoder_facts* facts) {
  return c::guarded([&] {
    const foveal::EncoderInfo& info = c::present("encoder", encoder).encoder.info();
    c::write_sized(
        foveal_encoder_facts{c::checked_size("facts", facts), info.architecture.c_str(),
                             info.vocabulary, info.context, info.size, info.warning.c_str()},
        facts);
  });
}

foveal_status foveal_encoder_encode(foveal_encoder* encoder,
                                    const foveal_encoder_text* const* texts, size_t count,
                                    float* vectors) {
  return c::guarded([&] {
    foveal::Encoder& own = c::present("encoder", encoder).encoder;
    if (count == 0) return;
    float* out = &c::present("vectors", vectors);
    std::vector<foveal::EncoderText> all;
    for (const foveal_encoder_text* pointer : c::list("texts", texts, count)) {
      const foveal_encoder_text text = c::sized("text", pointer);
      all.push_back({c::list("tokens", text.tokens, text.token_count), text.second_tokens,
                     text.prompt_tokens});
    }
    std::ranges::copy(own.encode(all), out);
  });
}
