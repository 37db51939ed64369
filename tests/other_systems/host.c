// Stands in for Python and XLA on another system: it loads the native library, and makes the calls that remote.py
// sends.
//
// A message is made of 64-bit numbers and of blobs, each of which is its size and then its bytes.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "xla/ffi/api/c_api.h"

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#include <windows.h>
#define dlopen(path, flags) LoadLibraryA(path)
#define dlsym GetProcAddress
#else
#include <dlfcn.h>
#endif
#include <pthread.h>

enum { kFunction, kHandler };
enum { kThreads = 4, kMostArguments = 6, kAlignment = 64 };

// Memory lasts until the next request. It starts on a cache line as XLA's does, and is as full of rubbish.
static void* allocations;

static void* allocate(size_t size) {
  char* block = malloc(size + 2 * kAlignment);
  memset(block, 0xff, size + 2 * kAlignment);
  *(void**)block = allocations;
  allocations = block;
  return block + 2 * kAlignment - (uintptr_t)block % kAlignment;
}

static void free_all(void) {
  while (allocations) {
    void* next = *(void**)allocations;
    free(allocations);
    allocations = next;
  }
}

static int64_t read_number(void) {
  int64_t number;
  if (fread(&number, sizeof number, 1, stdin) != 1) exit(0);
  return number;
}

static XLA_FFI_ByteSpan read_blob(void) {
  const size_t size = read_number();
  char* bytes = allocate(size + 1);
  if (fread(bytes, 1, size, stdin) != size) exit(1);
  bytes[size] = 0;
  return (XLA_FFI_ByteSpan){bytes, size};
}

static void write_number(int64_t number) { fwrite(&number, sizeof number, 1, stdout); }

static void write_blob(const void* bytes, size_t size) {
  write_number(size);
  fwrite(bytes, 1, size, stdout);
}

static void write_text(const char* text) { write_blob(text ? text : "", text ? strlen(text) : 0); }

// The part of XLA's interface that the library uses. An error is its own message.
static XLA_FFI_Error* create_error(XLA_FFI_Error_Create_Args* args) { return (XLA_FFI_Error*)strdup(args->message); }

static XLA_FFI_Error* count_threads(XLA_FFI_ThreadPool_NumThreads_Args* args) {
  *args->num_threads = kThreads;
  return NULL;
}

static void* run_task(void* copy) {
  XLA_FFI_ThreadPool_Schedule_Args* args = copy;
  args->task(args->data);
  free(copy);
  return NULL;
}

static XLA_FFI_Error* schedule(XLA_FFI_ThreadPool_Schedule_Args* args) {
  pthread_t thread;
  pthread_create(&thread, NULL, run_task, memcpy(malloc(sizeof *args), args, sizeof *args));
  pthread_detach(thread);
  return NULL;
}

static const XLA_FFI_Api kApi = {
    .struct_size = XLA_FFI_Api_STRUCT_SIZE,
    .api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, NULL, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR},
    .XLA_FFI_Error_Create = create_error,
    .XLA_FFI_ThreadPool_Schedule = schedule,
    .XLA_FFI_ThreadPool_NumThreads = count_threads,
};

// As ctypes would. Each argument is a number, or a blob that the function may change and that is sent back.
static void call_function(void* function) {
  int64_t arguments[kMostArguments] = {0};
  XLA_FFI_ByteSpan blobs[kMostArguments] = {0};
  const int64_t gives_text = read_number(), count = read_number();
  for (int i = 0; i < count; ++i) {
    arguments[i] = read_number() ? (int64_t)(blobs[i] = read_blob()).ptr : read_number();
  }
  const int64_t result = ((int64_t (*)(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t))function)(
      arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], arguments[5]);
  gives_text ? write_text((const char*)result) : write_number(result);
  for (int i = 0; i < count; ++i) write_blob(blobs[i].ptr, blobs[i].len);
}

static void* read_attribute(XLA_FFI_AttrType type) {
  const XLA_FFI_DataType dtype = read_number();
  const size_t length = read_number();
  const XLA_FFI_ByteSpan content = read_blob();
  union {
    XLA_FFI_Scalar scalar;
    XLA_FFI_Array array;
    XLA_FFI_ByteSpan text;
  }* attribute = allocate(sizeof *attribute);
  if (type == XLA_FFI_AttrType_SCALAR) attribute->scalar = (XLA_FFI_Scalar){dtype, (void*)content.ptr};
  if (type == XLA_FFI_AttrType_ARRAY) attribute->array = (XLA_FFI_Array){dtype, length, (void*)content.ptr};
  if (type == XLA_FFI_AttrType_STRING) attribute->text = content;
  return attribute;
}

static XLA_FFI_Attrs read_attributes(void) {
  XLA_FFI_Attrs all = {.struct_size = XLA_FFI_Attrs_STRUCT_SIZE, .size = read_number()};
  all.types = allocate(all.size * sizeof *all.types);
  all.names = allocate(all.size * sizeof *all.names);
  all.attrs = allocate(all.size * sizeof *all.attrs);
  for (int i = 0; i < all.size; ++i) {
    all.names[i] = allocate(sizeof **all.names);
    *all.names[i] = read_blob();
    all.types[i] = read_number();
    all.attrs[i] = read_attribute(all.types[i]);
  }
  return all;
}

// As XLA would. The results come last among the buffers, and each may share the memory of an argument.
static void call_handler(XLA_FFI_Handler* handler) {
  const XLA_FFI_Attrs attributes = read_attributes();
  const int64_t arguments = read_number(), results = read_number(), count = arguments + results;
  XLA_FFI_Buffer* buffers = allocate(count * sizeof *buffers);
  size_t* sizes = allocate(count * sizeof *sizes);
  void** pointers = allocate(count * sizeof *pointers);
  XLA_FFI_ArgType* types = allocate(count * sizeof *types);
  for (int i = 0; i < count; ++i) {
    const XLA_FFI_DataType dtype = read_number();
    const XLA_FFI_ByteSpan shape = read_blob();
    sizes[i] = read_number();
    const int64_t alias = read_number();
    void* data = i < arguments ? (void*)read_blob().ptr : alias < 0 ? allocate(sizes[i]) : buffers[alias].data;
    buffers[i] = (XLA_FFI_Buffer){XLA_FFI_Buffer_STRUCT_SIZE, NULL, dtype, data, shape.len / 8, (int64_t*)shape.ptr};
    pointers[i] = &buffers[i];
    types[i] = XLA_FFI_ArgType_BUFFER;
  }
  XLA_FFI_CallFrame frame = {
      .struct_size = XLA_FFI_CallFrame_STRUCT_SIZE,
      .api = &kApi,
      .stage = XLA_FFI_ExecutionStage_EXECUTE,
      .args = {XLA_FFI_Args_STRUCT_SIZE, NULL, arguments, types, pointers},
      .rets = {XLA_FFI_Rets_STRUCT_SIZE, NULL, results, (XLA_FFI_RetType*)types, pointers + arguments},
      .attrs = attributes,
  };
  write_text((const char*)handler(&frame));
  for (int i = arguments; i < count; ++i) write_blob(buffers[i].data, sizes[i]);
}

int main(int count, char** words) {
#ifdef _WIN32
  _setmode(_fileno(stdin), _O_BINARY);
  _setmode(_fileno(stdout), _O_BINARY);
#endif
  void* library = count == 2 ? dlopen(words[1], RTLD_NOW) : NULL;
  if (!library) return fputs("The native library does not load.\n", stderr), 1;
  for (;; fflush(stdout), free_all()) {
    const int64_t kind = read_number();
    const char* name = read_blob().ptr;
    void* function = (void*)dlsym(library, name);
    if (!function) return fprintf(stderr, "The native library does not export %s.\n", name), 1;
    kind == kFunction ? call_function(function) : call_handler((XLA_FFI_Handler*)function);
  }
}
