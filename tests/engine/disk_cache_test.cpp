#include <gtest/gtest.h>

#include <numeric>

#include "core/xxh64.hpp"
#include "kv_cache/disk_store.hpp"
#include "support/files.hpp"

namespace foveal::engine {
namespace {

namespace fs = std::filesystem;

DiskEntry sample() {
  const fs::path path = fs::path(FOVEAL_TESTS_DIR) / "engine" / "prompt_cache_v1.page";
  return read_entry(path).value_or(DiskEntry());
}

TEST(DiskCache, ChecksumsAreThoseOfTheReferenceLibrary) {
  EXPECT_EQ(xxh64_of(std::string()), 17241709254077376921U);
  EXPECT_EQ(xxh64_of(std::string(47, 'a'), 5), 4682382555687002183U);
}

/// Never change that file: users have such files.
TEST(DiskCache, AnEntryOfVersion1Opens) {
  const DiskEntry entry = sample();
  std::vector<int32_t> tokens(64);
  std::iota(tokens.begin(), tokens.end(), 1000);
  EXPECT_EQ(entry.fingerprint, 0x0123456789abcdefU);
  EXPECT_EQ(entry.pool, 2U);
  EXPECT_EQ(entry.tokens, tokens);
  EXPECT_EQ(entry.words, (std::vector<float>{0, 0.25, 0.5, 0.75, 1, 1.25, 1.5}));
}

TEST(DiskCache, ChangesAreMadeInOrderBeforeTheStoreEnds) {
  const fs::path folder = test::temporary_path("store");
  const DiskStore::Time now = DiskStore::Time::clock::now();
  {
    DiskStore store(folder, 1 << 20);
    for (int index = 0; index < 40; ++index) {
      store.apply({{std::to_string(index), now, sample()}});
      if (index % 2 == 1) store.apply({{std::to_string(index)}});
    }
  }
  const DiskStore store(folder, 1 << 20);
  for (int index = 0; index < 40; ++index)
    EXPECT_EQ(store.read(std::to_string(index)).has_value(), index % 2 == 0);
  fs::remove_all(folder);
}

}  // namespace
}  // namespace foveal::engine
