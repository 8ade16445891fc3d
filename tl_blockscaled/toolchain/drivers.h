// The few calls of the CUDA and HIP drivers that a launch needs. They are declared here and found by name, so
// that building takes neither vendor's headers and loading takes no GPU.
#pragma once

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>

#include "tvm/ffi/c_api.h"

#define BS_TRY(status)            \
  do {                            \
    if ((status) != 0) return -1; \
  } while (0)
#define BS_CALL(function, ...) BS_TRY(check(api.function(__VA_ARGS__), #function))
#define BS_FIND(function) BS_TRY(find_symbol(library, #function, api.function))

namespace bs {

// One kernel's launch. A size that the host code does not give is 1, or 0 for a cluster or for shared memory.
struct Launch {
  unsigned grid[3], block[3], cluster[3], shared_bytes;
  bool dependent, cooperative;
  void* stream;
  void** arguments;
};

constexpr int kRelaxedCapture = 2;  // Both drivers give this mode the same number.

template <class... Values>
int fail(const char* format, Values... values) {
  char message[1024];
  snprintf(message, sizeof message, format, values...);
  TVMFFIErrorSetRaisedFromCStr("RuntimeError", message);
  return -1;
}

template <class Function>
int find_symbol(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function ? 0 : fail("%s: the GPU's driver is too old to have %s; update it", BS_NAME, name);
}

#if !BS_IS_AMD

struct Attribute {
  int id;
  alignas(8) unsigned value[16];
};

struct Config {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  Attribute* attributes;
  unsigned attribute_count;
};

constexpr int kCooperative = 2, kClusterSize = 4, kDependent = 6;  // CUlaunchAttributeID
constexpr int kMostSharedBytes = 8, kAnyClusterSize = 14;          // CUfunction_attribute

struct {
  int (*cuInit)(unsigned);
  int (*cuDriverGetVersion)(int*);
  int (*cuGetErrorName)(int, const char**);
  int (*cuGetErrorString)(int, const char**);
  int (*cuDeviceGet)(int*, int);
  int (*cuDevicePrimaryCtxRetain)(void**, int);
  int (*cuCtxGetCurrent)(void**);
  int (*cuCtxGetDevice)(int*);
  int (*cuCtxPushCurrent_v2)(void*);
  int (*cuCtxPopCurrent_v2)(void**);
  int (*cuThreadExchangeStreamCaptureMode)(int*);
  int (*cuLibraryLoadData)(void**, const void*, int*, void**, unsigned, int*, void**, unsigned);
  int (*cuLibraryGetKernel)(void**, void*, const char*);
  int (*cuKernelSetAttribute)(int, int, void*, int);
  int (*cuLaunchKernelEx)(const Config*, void*, void**, void**);
  int (*cuTensorMapEncodeTiled)(void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*,
                                const uint32_t*, int, int, int, int);
} api;

struct Device {
  int handle;
  void* primary_context;
};

int check(int status, const char* call) {
  if (status == 0) return 0;
  const char *name = nullptr, *meaning = nullptr;
  int version = 0;
  api.cuGetErrorName(status, &name);
  api.cuGetErrorString(status, &meaning);
  api.cuDriverGetVersion(&version);
  if (version && version / 1000 < BS_COMPILER)
    return fail("%s was compiled by nvcc %d, and the driver is for CUDA %d.%d (%s gave %s); update the driver, "
                "or build with an older nvcc",
                BS_NAME, BS_COMPILER, version / 1000, version % 1000 / 10, call, name ? name : "an error");
  return fail("%s: %s failed with %s (%d): %s", BS_NAME, call, name ? name : "an unknown error", status,
              meaning ? meaning : "");
}

int open_driver(void* library) {
  BS_FIND(cuInit);
  BS_FIND(cuDriverGetVersion);
  BS_FIND(cuGetErrorName);
  BS_FIND(cuGetErrorString);
  BS_FIND(cuDeviceGet);
  BS_FIND(cuDevicePrimaryCtxRetain);
  BS_FIND(cuCtxGetCurrent);
  BS_FIND(cuCtxGetDevice);
  BS_FIND(cuCtxPushCurrent_v2);
  BS_FIND(cuCtxPopCurrent_v2);
  BS_FIND(cuThreadExchangeStreamCaptureMode);
  BS_FIND(cuLibraryLoadData);
  BS_FIND(cuLibraryGetKernel);
  BS_FIND(cuKernelSetAttribute);
  BS_FIND(cuLaunchKernelEx);
  BS_FIND(cuTensorMapEncodeTiled);
  BS_CALL(cuInit, 0);
  return 0;
}

void exchange_capture_mode(int* mode) { api.cuThreadExchangeStreamCaptureMode(mode); }

// The primary context is PyTorch's own. It is retained once, for the life of the process.
int open_device(Device& device, int index) {
  BS_CALL(cuDeviceGet, &device.handle, index);
  BS_CALL(cuDevicePrimaryCtxRetain, &device.primary_context, device.handle);
  return 0;
}

// A new thread has no context, and the default stream and tensor maps need one. A context that the caller has
// chosen on this device stays. `undo` is what `leave` takes, and is left negative if nothing has changed.
int enter(const Device& device, int& undo) {
  void* context;
  BS_CALL(cuCtxGetCurrent, &context);
  if (context == device.primary_context) return 0;
  if (context) {
    int current;
    BS_CALL(cuCtxGetDevice, &current);
    if (current == device.handle) return 0;
  }
  BS_CALL(cuCtxPushCurrent_v2, device.primary_context);
  undo = 0;
  return 0;
}

int leave(int) {
  void* popped;
  BS_CALL(cuCtxPopCurrent_v2, &popped);
  return 0;
}

// A library's kernels belong to no context: each launch runs in that of its stream.
int load(void*& module, const void* binary) {
  BS_CALL(cuLibraryLoadData, &module, binary, nullptr, nullptr, 0, nullptr, nullptr, 0);
  return 0;
}

int prepare(void*& function, void* module, const char* name, const Device& device, const Launch& launch) {
  BS_CALL(cuLibraryGetKernel, &function, module, name);
  BS_CALL(cuKernelSetAttribute, kMostSharedBytes, launch.shared_bytes, function, device.handle);
  if (launch.cluster[0]) BS_CALL(cuKernelSetAttribute, kAnyClusterSize, 1, function, device.handle);
  return 0;
}

int start(void* function, const Launch& launch) {
  const unsigned *grid = launch.grid, *block = launch.block, *cluster = launch.cluster;
  Attribute attributes[3];
  unsigned count = 0;
  if (cluster[0]) attributes[count++] = {kClusterSize, {cluster[0], cluster[1], cluster[2]}};
  if (launch.dependent) attributes[count++] = {kDependent, {1}};
  if (launch.cooperative) attributes[count++] = {kCooperative, {1}};
  Config config = {{grid[0], grid[1], grid[2]}, {block[0], block[1], block[2]}, launch.shared_bytes,
                   launch.stream, attributes, count};
  BS_CALL(cuLaunchKernelEx, &config, function, launch.arguments, nullptr);
  return 0;
}

// The host code gives the map, its type, rank and address, four lists of `rank` numbers, and four options.
int encode_tensor_map(void*, const TVMFFIAny* args, int32_t count, TVMFFIAny*) {
  constexpr int kMostAxes = 5;
  const int64_t rank = args[2].v_int64;
  if (rank < 1 || rank > kMostAxes || count != 8 + 4 * rank)
    return fail("%s: a tensor map has 1 to %d axes, not %d", BS_NAME, kMostAxes, int(rank));
  uint64_t sizes[kMostAxes], strides[kMostAxes + 1] = {};
  uint32_t box[kMostAxes], steps[kMostAxes];
  const TVMFFIAny *lists = args + 4, *options = lists + 4 * rank;
  for (int axis = 0; axis < rank; ++axis) {
    sizes[axis] = lists[axis].v_int64;
    strides[axis] = lists[rank + axis].v_int64;
    box[axis] = lists[2 * rank + axis].v_int64;
    steps[axis] = lists[3 * rank + axis].v_int64;
  }
  if (reinterpret_cast<uintptr_t>(args[3].v_ptr) % 16)
    return fail("%s: TMA needs a tensor that starts on 16 bytes, not at %p; clone it", BS_NAME, args[3].v_ptr);
  // The driver takes no stride for the innermost axis.
  BS_CALL(cuTensorMapEncodeTiled, args[0].v_ptr, args[1].v_int64, rank, args[3].v_ptr, sizes, strides + 1, box,
          steps, options[0].v_int64, options[1].v_int64, options[2].v_int64, options[3].v_int64);
  return 0;
}

#else

struct {
  const char* (*hipGetErrorName)(int);
  int (*hipGetLastError)();
  int (*hipGetDevice)(int*);
  int (*hipSetDevice)(int);
  int (*hipThreadExchangeStreamCaptureMode)(int*);
  int (*hipModuleLoadData)(void**, const void*);
  int (*hipModuleGetFunction)(void**, void*, const char*);
  int (*hipModuleLaunchKernel)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                               void*, void**, void**);
  int (*hipModuleLaunchCooperativeKernel)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                                          unsigned, void*, void**);
} api;

struct Device {
  int handle;
};

int check(int status, const char* call) {
  if (status == 0) return 0;
  // HIP also keeps the error for the thread, where PyTorch would find it after its own next launch.
  api.hipGetLastError();
  return fail("%s: %s failed with %s (%d)", BS_NAME, call, api.hipGetErrorName(status), status);
}

int open_driver(void* library) {
  BS_FIND(hipGetErrorName);
  BS_FIND(hipGetLastError);
  BS_FIND(hipGetDevice);
  BS_FIND(hipSetDevice);
  BS_FIND(hipThreadExchangeStreamCaptureMode);
  BS_FIND(hipModuleLoadData);
  BS_FIND(hipModuleGetFunction);
  BS_FIND(hipModuleLaunchKernel);
  BS_FIND(hipModuleLaunchCooperativeKernel);
  return 0;
}

void exchange_capture_mode(int* mode) { api.hipThreadExchangeStreamCaptureMode(mode); }

int open_device(Device& device, int index) {
  device.handle = index;
  return 0;
}

// Modules and the default stream are those of the thread's current device.
int enter(const Device& device, int& undo) {
  int current;
  BS_CALL(hipGetDevice, &current);
  if (current == device.handle) return 0;
  BS_CALL(hipSetDevice, device.handle);
  undo = current;
  return 0;
}

int leave(int undo) {
  BS_CALL(hipSetDevice, undo);
  return 0;
}

int load(void*& module, const void* binary) {
  BS_CALL(hipModuleLoadData, &module, binary);
  return 0;
}

int prepare(void*& function, void* module, const char* name, const Device&, const Launch&) {
  BS_CALL(hipModuleGetFunction, &function, module, name);
  return 0;
}

int start(void* function, const Launch& launch) {
  const unsigned *grid = launch.grid, *block = launch.block;
  for (int axis = 0; axis < 3; ++axis)
    if (uint64_t{grid[axis]} * block[axis] >> 32)
      return fail("%s: HIP launches fewer than 2^32 threads along an axis, not %u blocks of %u", BS_NAME,
                  grid[axis], block[axis]);
  if (launch.cooperative)
    BS_CALL(hipModuleLaunchCooperativeKernel, function, grid[0], grid[1], grid[2], block[0], block[1], block[2],
            launch.shared_bytes, launch.stream, launch.arguments);
  else
    BS_CALL(hipModuleLaunchKernel, function, grid[0], grid[1], grid[2], block[0], block[1], block[2],
            launch.shared_bytes, launch.stream, launch.arguments, nullptr);
  return 0;
}

#endif

}  // namespace bs
