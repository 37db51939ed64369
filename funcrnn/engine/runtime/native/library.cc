// Loads one library from its bytes, on Linux, macOS and Windows.
//
// Linux can load from memory. The others need a file, and scan each new one for malware, which takes tenths of a
// second. So a library has one lasting file, named by its digest, that every later process loads again.
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <stdexcept>
#include <string>

#include "loader.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#include <sys/stat.h>
#include <unistd.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#endif

namespace funcrnn {
namespace {

// What differs between the systems. Paths are UTF-8 on Windows.
#ifdef _WIN32
constexpr char kSeparator = '\\', kSuffix[] = ".dll";

std::wstring wide(const std::string& text) {
  std::wstring result(text.size(), 0);
  result.resize(MultiByteToWideChar(CP_UTF8, 0, text.data(), text.size(), result.data(), result.size()));
  return result;
}

uint64_t process_id() { return GetCurrentProcessId(); }
void make_folder(const std::string& path) { CreateDirectoryW(wide(path).c_str(), nullptr); }
FILE* open_file(const std::string& path, const char* mode) { return _wfopen(wide(path).c_str(), wide(mode).c_str()); }
void remove_file(const std::string& path) { DeleteFileW(wide(path).c_str()); }
void move_file(const std::string& from, const std::string& to) {
  MoveFileExW(wide(from).c_str(), wide(to).c_str(), MOVEFILE_REPLACE_EXISTING);
}

void* open_library(const std::string& path) {
  DWORD mode;
  SetThreadErrorMode(SEM_FAILCRITICALERRORS, &mode);  // Or a damaged library opens a dialogue box.
  void* handle = LoadLibraryExW(wide(path).c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
  const DWORD error = GetLastError();
  SetThreadErrorMode(mode, nullptr);
  return handle ? handle : throw std::runtime_error("Windows error " + std::to_string(error) + " for " + path);
}
void* find_function(void* handle, const char* name) { return (void*)GetProcAddress(HMODULE(handle), name); }
void close_library(void* handle) { FreeLibrary(HMODULE(handle)); }
#else
constexpr char kSeparator = '/', kSuffix[] = ".so";

uint64_t process_id() { return getpid(); }
void make_folder(const std::string& path) { mkdir(path.c_str(), 0700); }
FILE* open_file(const std::string& path, const char* mode) { return std::fopen(path.c_str(), mode); }
void remove_file(const std::string& path) { unlink(path.c_str()); }
void move_file(const std::string& from, const std::string& to) { std::rename(from.c_str(), to.c_str()); }

void* open_library(const std::string& path) {
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  return handle ? handle : throw std::runtime_error(dlerror());
}
void* find_function(void* handle, const char* name) { return dlsym(handle, name); }
void close_library(void* handle) { dlclose(handle); }
#endif

using File = std::unique_ptr<FILE, int (*)(FILE*)>;

std::atomic<uint64_t> files_made{0};
std::mutex folder_mutex;
std::string& chosen_folder = *new std::string;  // Never destroyed: a loop may be running at exit.

bool write_all(FILE* file, std::string_view bytes) {
  return file && std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size() && std::fflush(file) == 0;
}

bool holds(const std::string& path, std::string_view bytes) {
  std::string content(bytes.size() + 1, 0);
  const File file(open_file(path, "rb"), std::fclose);
  content.resize(file ? std::fread(content.data(), 1, content.size(), file.get()) : 0);
  return content == bytes;
}

// The user may have deleted the cache since the folder was chosen.
std::string existing_folder() {
  std::lock_guard lock(folder_mutex);
  if (chosen_folder.empty()) throw std::runtime_error("there is no folder to load it from; set FUNCRNN_CACHE_DIR");
  make_folder(chosen_folder.substr(0, chosen_folder.rfind(kSeparator)));
  make_folder(chosen_folder);
  return chosen_folder;
}

void* from_file(const char* name, std::string_view bytes) {
  const std::string path = existing_folder() + kSeparator + name + kSuffix;
  if (holds(path, bytes)) return open_library(path);

  // A file is never changed in place: another process may have it loaded, and macOS remembers its signature.
  const std::string draft = path + "." + std::to_string(process_id()) + "-" + std::to_string(++files_made) + ".tmp";
  const bool written = write_all(File(open_file(draft, "wb"), std::fclose).get(), bytes);
  const std::string cause = written ? "it cannot be replaced" : std::strerror(errno);
  if (written) move_file(draft, path);
  remove_file(draft);
  // Windows refuses the move if another process has just put the same library there, and loaded it.
  if (!holds(path, bytes)) throw std::runtime_error("cannot write " + path + ": " + cause + "; set FUNCRNN_CACHE_DIR");
  return open_library(path);
}

// This needs no folder that is writable and may hold programs. Null where the system forbids it, or has no /proc.
void* from_memory([[maybe_unused]] std::string_view bytes) {
#ifdef SYS_memfd_create  // glibc has a function for it only since 2.27.
  constexpr unsigned kCloseOnExec = 1;
  const int descriptor = syscall(SYS_memfd_create, "funcrnn", kCloseOnExec);
  const File file(fdopen(descriptor, "wb"), std::fclose);
  if (!write_all(file.get(), bytes)) return nullptr;
  // dlopen knows a library by its path, and descriptors are reused, so each is given a spelling of its own.
  std::string path = "/proc/self/fd/";
  for (uint64_t number = ++files_made; number; number /= 2) path += number % 2 ? "./" : "/";
  return dlopen((path + std::to_string(descriptor)).c_str(), RTLD_NOW | RTLD_LOCAL);
#else
  return nullptr;
#endif
}

}  // namespace

Library::Library(const char* name, std::string_view bytes) : handle_(from_memory(bytes)) {
  if (!handle_) handle_ = from_file(name, bytes);
}

Library::~Library() { close_library(handle_); }

void* Library::function(const char* name) const {
  void* address = find_function(handle_, name);
  return address ? address : throw std::runtime_error(std::string("it has no function ") + name);
}

}  // namespace funcrnn

// An absolute path, in which no other user can write.
FUNCRNN_EXPORT void funcrnn_set_library_folder(const char* path) {
  std::lock_guard lock(funcrnn::folder_mutex);
  funcrnn::chosen_folder = path;
}
