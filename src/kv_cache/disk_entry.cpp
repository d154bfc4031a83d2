#include "kv_cache/disk_entry.hpp"

#include <fstream>

#include "core/xxh64.hpp"

namespace foveal::engine {
namespace {

namespace fs = std::filesystem;

struct Header {
  std::array<char, 8> magic{'f', 'o', 'v', 'e', 'a', 'l', '-', 'p'};
  uint32_t version = 1;
  uint32_t pool = 0;
  uint64_t fingerprint = 0;
  uint64_t tokens = 0, words = 0;
};
static_assert(sizeof(Header) == 40);

uint64_t checksum_of(const Header& header, const DiskEntry& entry) {
  return xxh64_of(entry.words, xxh64_of(entry.tokens, xxh64_of(std::span(&header, 1))));
}

template <class Value>
bool read(std::istream& file, Value* values, uint64_t count = 1) {
  const auto bytes = static_cast<std::streamsize>(count * sizeof(Value));
  return file.read(reinterpret_cast<char*>(values), bytes).good();
}

template <class Value>
void write(std::ostream& file, const Value* values, uint64_t count = 1) {
  const auto bytes = static_cast<std::streamsize>(count * sizeof(Value));
  file.write(reinterpret_cast<const char*>(values), bytes);
}

}  // namespace

std::optional<DiskEntry> read_entry(const fs::path& path) {
  std::error_code error;
  const uint64_t size = file_size(path, error);
  if (error) return std::nullopt;
  std::ifstream file(path, std::ios::binary);
  Header header;
  uint64_t checksum = 0;
  if (!read(file, &header) || header.magic != Header().magic ||
      header.version != Header().version || header.tokens > size || header.words > size ||
      sizeof(header) + 4 * (header.tokens + header.words) + sizeof(checksum) != size) {
    return std::nullopt;
  }
  DiskEntry entry{header.fingerprint, header.pool, std::vector<int32_t>(header.tokens),
                  std::vector<float>(header.words)};
  const bool whole = read(file, entry.tokens.data(), header.tokens) &&
                     read(file, entry.words.data(), header.words) && read(file, &checksum);
  if (!whole || checksum != checksum_of(header, entry)) return std::nullopt;
  return entry;
}

bool write_entry(const DiskEntry& entry, const fs::path& path) {
  const Header header{.pool = entry.pool,
                      .fingerprint = entry.fingerprint,
                      .tokens = entry.tokens.size(),
                      .words = entry.words.size()};
  const uint64_t checksum = checksum_of(header, entry);
  std::ofstream file(path, std::ios::binary);
  std::error_code error;
  permissions(path, fs::perms::owner_read | fs::perms::owner_write, error);
  if (error) return false;
  write(file, &header);
  write(file, entry.tokens.data(), header.tokens);
  write(file, entry.words.data(), header.words);
  write(file, &checksum);
  file.close();
  return file.good();
}

}  // namespace foveal::engine
