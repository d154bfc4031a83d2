#include "core/os/library.hpp"

#include "core/os/windows/win32.hpp"

namespace foveal::os {

/// Not from the working directory, where anyone may have left a file of that name.
Library::Library(const std::filesystem::path& path)
    : handle_(LoadLibraryExW(std::filesystem::path(path).make_preferred().c_str(), nullptr,
                             LOAD_LIBRARY_SEARCH_DEFAULT_DIRS)) {
  if (handle_ != nullptr) return;
  const std::string reason = reason_for(GetLastError());
  fail(ErrorCode::kUnavailable, "cannot load ", to_utf8(path), ": ", reason);
}

void* Library::find(const char* symbol) const {
  const FARPROC found = GetProcAddress(static_cast<HMODULE>(handle_), symbol);
  if (found == nullptr)
    fail(ErrorCode::kUnavailable, "cannot load ", symbol, ": ", reason_for(GetLastError()));
  return reinterpret_cast<void*>(found);
}

std::filesystem::path Library::own_path() {
  HMODULE module = nullptr;
  GetModuleHandleExW(
      GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
      L"any address in it", &module);
  std::wstring name(UNICODE_STRING_MAX_CHARS, L'\0');
  name.resize(GetModuleFileNameW(module, name.data(), name.size()));
  return name;
}

}  // namespace foveal::os
