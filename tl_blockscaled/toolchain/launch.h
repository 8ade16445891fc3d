// Follows TileLang's generated host code, which checks the arguments and works out grids and tensor maps. That
// code asks for a function to choose the device, one to encode a tensor map, and one for each kernel. These are
// the answers, so a launch needs only tvm-ffi's C interface and the GPU's driver.
//
// launcher.py defines BS_NAME, BS_HOST_CODE, BS_FORMS, BS_KERNELS, BS_IS_AMD and BS_COMPILER.
#pragma once

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "drivers.h"
#include "tvm/ffi/extra/c_env_api.h"

namespace bs {

constexpr int kMostDevices = 128;  // PyTorch numbers them with a signed byte.

struct Kernel {
  const char* name;
  // A letter for each parameter: 'f' for a float32, 'm' for a tensor map, and 'v' for an integer, a double or
  // a pointer, which lies at the start of its eight bytes.
  const char* parameters;
  // A digit for each size that follows the arguments: the three of the grid, block and cluster, and 9 for
  // the bytes of shared memory.
  const char* sizes;
  bool dependent, cooperative;
  struct {
    void* function;
    unsigned shared_bytes;
  } on[kMostDevices];
};

Kernel kernels[] = {BS_KERNELS};

// Whatever is set up by a first launch is set up under this lock, and published by an atomic store.
pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
char *driver_name, *binary;
bool has_driver, has_device[kMostDevices];
Device devices[kMostDevices];
void* modules[kMostDevices];

// The call that this thread is in.
__thread struct {
  int device_type, device, undo;
} call;

// While any thread captures a graph, the drivers forbid calls that allocate, unless they are told otherwise.
template <class Work>
int outside_capture(Work work) {
  int mode = kRelaxedCapture;
  exchange_capture_mode(&mode);
  const int status = work();
  exchange_capture_mode(&mode);
  return status;
}

template <class Work>
int locked(Work work) {
  pthread_mutex_lock(&lock);
  const int status = work();
  pthread_mutex_unlock(&lock);
  return status;
}

int open_once(int index) {
  if (!has_driver) {
    void* library = dlopen(driver_name, RTLD_LAZY);
    if (!library) return fail("%s: the GPU's driver cannot be opened: %s", BS_NAME, dlerror());
    BS_TRY(open_driver(library));
    has_driver = true;
  }
  if (!has_device[index]) BS_TRY(outside_capture([&] { return open_device(devices[index], index); }));
  __atomic_store_n(&has_device[index], true, __ATOMIC_RELEASE);
  return 0;
}

int restore_device() {
  const int undo = call.undo;
  call.undo = -1;
  return undo < 0 ? 0 : leave(undo);
}

int set_device(void*, const TVMFFIAny* args, int32_t, TVMFFIAny*) {
  const int index = args[1].v_int64;
  if (index < 0 || index >= kMostDevices) return fail("%s: there is no device %d", BS_NAME, index);
  if (!__atomic_load_n(&has_device[index], __ATOMIC_ACQUIRE)) BS_TRY(locked([&] { return open_once(index); }));
  BS_TRY(restore_device());
  call.device_type = args[0].v_int64;
  call.device = index;
  return enter(devices[index], call.undo);
}

int load_once(Kernel& kernel, int index, const Launch& launch) {
  auto& on = kernel.on[index];
  if (on.function && launch.shared_bytes <= on.shared_bytes) return 0;
  // One CUDA library serves every device, and a HIP module serves one.
  void *&module = modules[BS_IS_AMD ? index : 0], *loaded = module, *function;
  if (!loaded) BS_TRY(load(loaded, binary));
  module = loaded;
  BS_TRY(prepare(function, module, kernel.name, devices[index], launch));
  __atomic_store_n(&on.shared_bytes, launch.shared_bytes, __ATOMIC_RELEASE);
  __atomic_store_n(&on.function, function, __ATOMIC_RELEASE);
  return 0;
}

int launch_kernel(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny*) {
  Kernel& kernel = *static_cast<Kernel*>(self);
  const int parameters = strlen(kernel.parameters), index = call.device;
  if (index < 0) return fail("%s takes no tensor on a GPU, so it has no device to run on", BS_NAME);
  if (count != parameters + int(strlen(kernel.sizes))) return fail("%s got %d arguments", kernel.name, count);

  float floats[count];
  void* arguments[count];
  for (int at = 0; at < parameters; ++at) {
    switch (kernel.parameters[at]) {
      case 'f': floats[at] = args[at].v_float64, arguments[at] = floats + at; break;
      case 'm': arguments[at] = args[at].v_ptr; break;
      case 'v': arguments[at] = const_cast<int64_t*>(&args[at].v_int64); break;
      default: return fail("%s: a kernel's numbers must be integers, float32 or float64", kernel.name);
    }
  }
  unsigned sizes[10] = {1, 1, 1, 1, 1, 1, 0, 0, 0, 0};
  for (int at = parameters; at < count; ++at) {
    const int place = kernel.sizes[at - parameters] - '0';
    const long long size = args[at].v_int64;
    if (size < (place == 9 ? 0 : 1) || size > INT32_MAX)
      return fail("%s cannot be launched with %lld %s", kernel.name, size,
                  place < 3 ? "blocks along an axis of its grid" : "as one of its sizes");
    sizes[place] = size;
  }
  Launch launch = {{sizes[0], sizes[1], sizes[2]}, {sizes[3], sizes[4], sizes[5]}, {sizes[6], sizes[7], sizes[8]},
                   sizes[9], kernel.dependent, kernel.cooperative,
                   // tvm-ffi has asked PyTorch for the current stream of the tensors' device.
                   TVMFFIEnvGetStream(call.device_type, index), arguments};

  auto& on = kernel.on[index];
  if (!__atomic_load_n(&on.function, __ATOMIC_ACQUIRE) ||
      launch.shared_bytes > __atomic_load_n(&on.shared_bytes, __ATOMIC_ACQUIRE))
    BS_TRY(locked([&] { return outside_capture([&] { return load_once(kernel, index, launch); }); }));
  return start(__atomic_load_n(&on.function, __ATOMIC_ACQUIRE), launch);
}

int run(const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  call.device = call.undo = -1;
  const int status = BS_HOST_CODE(nullptr, const_cast<TVMFFIAny*>(args), count, result);
  return restore_device() ? -1 : status;
}

bool is_contiguous(const DLTensor& tensor) {
  int64_t size = 1;
  for (int axis = tensor.ndim - 1; tensor.strides && axis >= 0; size *= tensor.shape[axis--])
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != size) return false;
  return true;
}

struct View {
  DLTensor tensor;
  int64_t shape[2], strides[2];
};

// Describes a contiguous tensor as a vector, or as a matrix whose rows are its last axis.
void join_axes(const DLTensor& given, int rank, View& view) {
  const int kept = rank == 2 && given.ndim > 0;
  view = {given, {1, kept ? given.shape[given.ndim - 1] : 1}, {1, 1}};
  for (int axis = 0; axis < given.ndim - kept; ++axis) view.shape[0] *= given.shape[axis];
  view.strides[0] = view.shape[1];
  view.tensor.ndim = rank;
  view.tensor.shape = view.shape;
  view.tensor.strides = view.strides;
}

}  // namespace bs

extern "C" {

int TVMBackendGetFuncFromEnv(void*, const char* name, TVMFFIObjectHandle* out) {
  if (!strcmp(name, "__tvm_set_device")) return TVMFFIFunctionCreate(nullptr, bs::set_device, nullptr, out);
#if !BS_IS_AMD
  if (!strcmp(name, "__tvm_tensormap_create_tiled"))
    return TVMFFIFunctionCreate(nullptr, bs::encode_tensor_map, nullptr, out);
#endif
  for (bs::Kernel& kernel : bs::kernels)
    if (!strcmp(name, kernel.name)) return TVMFFIFunctionCreate(&kernel, bs::launch_kernel, nullptr, out);
  // Only a user's own kernel asks for more, and TileLang is loaded wherever one of those was traced.
  TVMFFIByteArray global = {name, strlen(name)};
  BS_TRY(TVMFFIFunctionGetGlobal(&global, out));
  return *out ? 0 : bs::fail("%s calls %s, which nothing has registered", BS_NAME, name);
}

// Takes the name of the driver's library and the binary, both as bytes.
int __tvm_ffi_bs_open(void*, const TVMFFIAny* args, int32_t, TVMFFIAny*) {
  char** kept[] = {&bs::driver_name, &bs::binary};
  for (int at = 0; at < 2; ++at) {
    const bool is_borrowed = args[at].type_index == kTVMFFIByteArrayPtr;
    const TVMFFIByteArray* bytes =
        is_borrowed ? static_cast<TVMFFIByteArray*>(args[at].v_ptr) : TVMFFIBytesGetByteArrayPtr(args[at].v_obj);
    if (!(*kept[at] = static_cast<char*>(calloc(bytes->size + 1, 1)))) return bs::fail("%s: no memory", BS_NAME);
    memcpy(*kept[at], bytes->data, bytes->size);
  }
  return 0;
}

int __tvm_ffi_bs_launch(void*, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  return bs::run(args, count, result);
}

// The same, but it makes the views that would each cost PyTorch a microsecond. By its letter in BS_FORMS, a
// parameter takes any contiguous tensor as a matrix ('m'), as a vector ('v') or as int32 words ('w').
int __tvm_ffi_bs_launch_joining(void*, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  constexpr int kCount = sizeof BS_FORMS - 1;
  if (count != kCount) return bs::run(args, count, result);
  TVMFFIAny joined[kCount + 1];
  bs::View views[kCount + 1];
  for (int at = 0; at < kCount; ++at) {
    const char form = BS_FORMS[at];
    const int rank = form == 'm' ? 2 : 1;
    joined[at] = args[at];
    if (args[at].type_index != kTVMFFITensor || form == '-') continue;
    const DLTensor& given = *TVMFFITensorGetDLTensorPtr(args[at].v_obj);
    if ((given.ndim == rank && form != 'w') || !bs::is_contiguous(given)) continue;
    bs::join_axes(given, rank, views[at]);
    if (form == 'w' && given.dtype.code == kDLInt && given.dtype.bits == 64)
      views[at].tensor.dtype.bits = 32, views[at].shape[0] *= 2;
    joined[at].type_index = kTVMFFIDLTensorPtr;
    joined[at].v_ptr = &views[at].tensor;
  }
  return bs::run(joined, count, result);
}

}  // extern "C"
