#include "core/os/mapping.hpp"

#include <memory>

#include "core/os/windows/win32.hpp"

namespace foveal::os {

Mapping::~Mapping() {
  if (!bytes_.empty() && !UnmapViewOfFile(data())) VirtualFree(data(), 0, MEM_RELEASE);
}

Mapping Mapping::reserve(size_t bytes, std::optional<int> node) {
  if (bytes == 0) return {};
  void* data = VirtualAllocExNuma(GetCurrentProcess(), nullptr, bytes, MEM_RESERVE, PAGE_READWRITE,
                                  node ? *node : NUMA_NO_PREFERRED_NODE);
  if (data == nullptr) fail(ErrorCode::kOutOfMemory, "cannot allocate ", bytes, " bytes");
  return {data, bytes};
}

/// Windows charges these to memory and the paging file at once, though they are not yet touched.
bool Mapping::make_writable(std::span<std::byte> part) {
  return VirtualAlloc(part.data(), part.size(), MEM_COMMIT, PAGE_READWRITE) != nullptr;
}

Mapping Mapping::file(const std::filesystem::path& path) {
  using Handle = std::unique_ptr<void, decltype(&CloseHandle)>;
  const auto require_done = [&](bool done) {
    if (done) return;
    const std::string reason = reason_for(GetLastError());
    fail(ErrorCode::kBadFile, "cannot read ", to_utf8(path), ": ", reason);
  };
  // Others may rename or delete it, as elsewhere. The view keeps it once the handles are closed.
  HANDLE opened = CreateFileW(path.c_str(), GENERIC_READ,
                              FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, nullptr,
                              OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, nullptr);
  require_done(opened != INVALID_HANDLE_VALUE);
  const Handle file(opened, CloseHandle);
  LARGE_INTEGER size{};
  require_done(GetFileSizeEx(file.get(), &size));
  if (size.QuadPart == 0) return {};
  const Handle section(CreateFileMappingW(file.get(), nullptr, PAGE_READONLY, 0, 0, nullptr),
                       CloseHandle);
  require_done(section != nullptr);
  void* data = MapViewOfFile(section.get(), FILE_MAP_READ, 0, 0, 0);
  require_done(data != nullptr);
  return {data, static_cast<size_t>(size.QuadPart)};
}

/// On pages that are not locked, this is the documented way out of the working set.
void Mapping::evict(std::span<std::byte> part) { VirtualUnlock(part.data(), part.size()); }

void Mapping::lock(std::span<const std::byte> part) {
  if (part.empty()) return;
  // A process can lock no more than the minimum of its working set.
  const size_t more = part.size() + 2 * 4096;
  SIZE_T least = 0;
  SIZE_T most = 0;
  if (GetProcessWorkingSetSize(GetCurrentProcess(), &least, &most) &&
      SetProcessWorkingSetSize(GetCurrentProcess(), least + more, most + more) &&
      VirtualLock(const_cast<std::byte*>(part.data()), part.size())) {
    return;
  }
  fail(ErrorCode::kOutOfMemory, "cannot lock the weights in memory: ", reason_for(GetLastError()));
}

}  // namespace foveal::os
