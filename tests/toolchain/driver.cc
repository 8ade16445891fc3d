// Stands in for both drivers, and writes down what it is asked. The CUDA half is compiled against NVIDIA's own
// header, so the launcher's constants and structures are read as the real driver would read them.
#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

extern "C" {

char calls[1 << 14];
int failing_launch, version = 13000;
int current = -1;  // The device of the thread's context, or -1 for none.
int is_users;      // Whether that context is another than the device's primary one.
static int pushed_over, capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

#define NOTE(format, ...) sprintf(calls + strlen(calls), format "\n", ##__VA_ARGS__)

static int exchange(int* mode) {
  int old = capture_mode;
  capture_mode = *mode, *mode = old;
  return 0;
}

static void note_load(const void* code) {
  NOTE("load %.3s%s", (const char*)code + 1, capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED ? "" : " in capture");
}

// The tests' kernels all end in a float32 and an int32.
static int note_launch(const unsigned* sizes, void* stream, void** arguments) {
  NOTE("launch on %d, stream %d: grid %u %u %u, block %u %u %u, shared %u, numbers %g %d%s", current,
       int(intptr_t(stream)), sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5], sizes[6],
       *(float*)arguments[2], *(int*)arguments[3], capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL ? "" : " relaxed");
  return failing_launch;
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* out) { return *out = version, CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult, const char** out) { return *out = "CUDA_ERROR_PLANTED", CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** out) { return *out = "planted", CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* out, int index) { return *out = 100 + index, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice device) {
  return *out = CUcontext(intptr_t(device)), CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* out) {
  return *out = current < 0 ? nullptr : CUcontext(intptr_t(100 + current + 1000 * is_users)), CUDA_SUCCESS;
}
CUresult cuCtxGetDevice(CUdevice* out) {
  return current < 0 ? CUDA_ERROR_INVALID_CONTEXT : (*out = 100 + current, CUDA_SUCCESS);
}
CUresult cuCtxPushCurrent(CUcontext context) {
  NOTE("switch");
  return pushed_over = current, current = intptr_t(context) - 100, CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext*) { return current = pushed_over, CUDA_SUCCESS; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) { return CUresult(exchange((int*)mode)); }
CUresult cuLibraryLoadData(CUlibrary* out, const void* code, CUjit_option*, void**, unsigned, CUlibraryOption*,
                           void**, unsigned) {
  return note_load(code), *out = CUlibrary(1), CUDA_SUCCESS;
}
CUresult cuLibraryGetKernel(CUkernel* out, CUlibrary, const char*) { return *out = CUkernel(1), CUDA_SUCCESS; }
CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel, CUdevice device) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) NOTE("allow %d on %d", value, device - 100);
  else if (attribute != CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) return CUDA_ERROR_INVALID_VALUE;
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction, void** arguments, void**) {
  for (const CUlaunchAttribute* each = c->attrs; each < c->attrs + c->numAttrs; ++each) {
    auto cluster = each->value.clusterDim;
    if (each->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) NOTE("cluster %u %u %u", cluster.x, cluster.y, cluster.z);
    else if (each->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      NOTE("dependent %d", each->value.programmaticStreamSerializationAllowed);
    else return CUDA_ERROR_INVALID_VALUE;
  }
  if (!strcmp((const char*)arguments[0], "encoded")) NOTE("with the map");
  unsigned sizes[] = {c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ, c->sharedMemBytes};
  return CUresult(note_launch(sizes, c->hStream, arguments));
}
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void*,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  if (current < 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (type != CU_TENSOR_MAP_DATA_TYPE_FLOAT32 || rank != 2 || uintptr_t(map) % 64) return CUDA_ERROR_INVALID_VALUE;
  NOTE("map %d x %d, rows %d apart, box %u x %u", int(sizes[1]), int(sizes[0]), int(strides[0]), box[1], box[0]);
  return strcpy((char*)map, "encoded"), CUDA_SUCCESS;
}

const char* hipGetErrorName(int) { return "hipErrorPlanted"; }
int hipGetLastError() { return NOTE("clear"), 0; }
int hipGetDevice(int* out) { return *out = current, 0; }
int hipSetDevice(int device) { return current = device, 0; }
int hipThreadExchangeStreamCaptureMode(int* mode) { return exchange(mode); }
int hipModuleLoadData(intptr_t* out, const void* code) { return note_load(code), *out = 100 + current, 0; }
int hipModuleGetFunction(intptr_t* out, intptr_t module, const char*) { return *out = module, 0; }
int hipModuleLaunchCooperativeKernel() { return 1; }
int hipModuleLaunchKernel(intptr_t function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                          unsigned bz, unsigned shared, void* stream, void** arguments, void**) {
  unsigned sizes[] = {gx, gy, gz, bx, by, bz, shared};
  return function == 100 + current ? note_launch(sizes, stream, arguments) : 1;
}
}
