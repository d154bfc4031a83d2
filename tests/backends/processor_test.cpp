#include "backends/cpu/processor.hpp"

#include <gtest/gtest.h>

#include <fstream>
#include <iterator>
#include <set>
#include <string>

namespace foveal::cpu {
namespace {

#ifdef __x86_64__
/// Wine shows this file too.
TEST(Processor, HasTheFeaturesThatLinuxLists) {
  std::ifstream file("/proc/cpuinfo");
  const std::set<std::string> words(std::istream_iterator<std::string>{file}, {});
  if (words.empty()) GTEST_SKIP() << "needs /proc/cpuinfo";
  const X86Features has = x86_features();
  EXPECT_EQ(has.intel, words.contains("GenuineIntel"));
  EXPECT_EQ(has.zen5, words.contains("AuthenticAMD") && words.contains("avx512_vp2intersect"));
  EXPECT_EQ(has.avx2, words.contains("avx2"));
  EXPECT_EQ(has.avx_vnni, words.contains("avx_vnni"));
  EXPECT_EQ(has.avx512, words.contains("avx512bw"));
  EXPECT_EQ(has.avx512_vnni, words.contains("avx512_vnni"));
  EXPECT_EQ(has.avx512_bf16, words.contains("avx512_bf16"));
  EXPECT_EQ(has.amx, words.contains("amx_int8"));
}
#endif

}  // namespace
}  // namespace foveal::cpu
