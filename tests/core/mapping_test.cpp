#include "core/os/mapping.hpp"

#include <gtest/gtest.h>

#include <fstream>

#include "core/os/library.hpp"
#include "core/os/machine.hpp"
#include "support/errors.hpp"
#include "support/files.hpp"

namespace foveal::os {
namespace {

TEST(Mapping, ReservesMoreThanThereIsAndKeepsWhatItCommitted) {
  Mapping memory = Mapping::reserve(available_memory() + (int64_t{1} << 30));
  memory.commit(1);
  memory.data()[0] = std::byte{7};
  Mapping moved = std::move(memory);
  moved.commit(3 * kHugePage + 1);
  EXPECT_EQ(moved.data()[0], std::byte{7});
  EXPECT_EQ(moved.data()[3 * kHugePage], std::byte{0});
}

TEST(Mapping, RefusesMoreThanThereAreAddresses) {
  EXPECT_TRUE(test::refuses([] { Mapping::zeros(size_t{1} << 60); }, {"cannot allocate"}));
}

TEST(Mapping, LocksAPart) {
  const Mapping memory = Mapping::zeros(1 << 16, 0);
  EXPECT_NO_THROW(Mapping::lock(memory.bytes().subspan(100, 5000)));
}

TEST(Mapping, AFileStaysReadableOnceReleased) {
  const std::filesystem::path path = test::temporary_path("file");
  EXPECT_TRUE(test::refuses([&] { Mapping::file(path); }, {"cannot read", "é模型🦉"}));
  std::ofstream(path).close();
  EXPECT_EQ(Mapping::file(path).size(), 0);
  std::ofstream(path, std::ios::binary) << std::string(100000, 'a') << "\r\n";
  {
    const Mapping file = Mapping::file(path);
    ASSERT_EQ(file.size(), 100002);
    file.release(file.bytes().subspan(5000));
    EXPECT_EQ(file.bytes().back(), std::byte{'\n'});
  }
  EXPECT_TRUE(remove(path));
}

TEST(Library, NamesAFileThatItCannotLoad) {
  EXPECT_TRUE(test::refuses([] { Library{test::temporary_path("library")}; }, {"é模型🦉"}));
}

TEST(Library, KnowsItsOwnFile) { EXPECT_EQ(Library::own_path().stem(), "foveal_tests"); }

}  // namespace
}  // namespace foveal::os
