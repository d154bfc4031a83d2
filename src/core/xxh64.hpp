// XXH64, by Yann Collet's specification. Unlike std::hash it is the same everywhere, as files need.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <span>

namespace foveal {

static_assert(std::endian::native == std::endian::little);

inline uint64_t xxh64(std::span<const std::byte> bytes, uint64_t seed = 0) {
  constexpr uint64_t kPrime1 = 0x9E3779B185EBCA87, kPrime2 = 0xC2B2AE3D27D4EB4F,
                     kPrime3 = 0x165667B19E3779F9, kPrime4 = 0x85EBCA77C2B2AE63,
                     kPrime5 = 0x27D4EB2F165667C5;
  const auto take = [&](size_t size) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data(), size);
    bytes = bytes.subspan(size);
    return word;
  };
  const auto mix = [](uint64_t sum, uint64_t word) {
    return std::rotl(sum + word * kPrime2, 31) * kPrime1;
  };

  const uint64_t size = bytes.size();
  uint64_t hash = seed + kPrime5;
  if (size >= 32) {
    std::array<uint64_t, 4> lanes{seed + kPrime1 + kPrime2, seed + kPrime2, seed, seed - kPrime1};
    while (bytes.size() >= 32) {
      for (uint64_t& lane : lanes) lane = mix(lane, take(8));
    }
    hash = std::rotl(lanes[0], 1) + std::rotl(lanes[1], 7) + std::rotl(lanes[2], 12) +
           std::rotl(lanes[3], 18);
    for (const uint64_t lane : lanes) hash = (hash ^ mix(0, lane)) * kPrime1 + kPrime4;
  }
  hash += size;
  while (bytes.size() >= 8) hash = std::rotl(hash ^ mix(0, take(8)), 27) * kPrime1 + kPrime4;
  if (bytes.size() >= 4) hash = std::rotl(hash ^ (take(4) * kPrime1), 23) * kPrime2 + kPrime3;
  while (!bytes.empty()) hash = std::rotl(hash ^ (take(1) * kPrime5), 11) * kPrime1;
  hash = (hash ^ (hash >> 33)) * kPrime2;
  hash = (hash ^ (hash >> 29)) * kPrime3;
  return hash ^ (hash >> 32);
}

/// Of the bytes of a string or a vector.
uint64_t xxh64_of(const auto& values, uint64_t seed = 0) {
  return xxh64(std::as_bytes(std::span(values)), seed);
}

}  // namespace foveal
