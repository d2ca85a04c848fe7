// Stands in for libcuda.so.1. It is built against the toolkit's cuda.h, so it reads each call as the driver would.
#include <cuda.h>

#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <string>
#include <vector>

struct CUctx_st {
  int unused;
};
struct CUmod_st {
  CUcontext context;
};
struct CUfunc_st {
  CUcontext context;
  std::string name;
  int shared_limit, carveout;
};

namespace {

// Device 0 is an H100, device 1 an RTX 3090.
const std::map<CUdevice_attribute, std::vector<int>> kAttributes = {
    {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, {9, 8}},
    {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, {0, 6}},
    {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, {132, 82}},
    {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, {232448, 101376}},
    {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, {233472, 102400}},
};

CUctx_st contexts[2];
std::deque<CUmod_st> modules;
std::deque<CUfunc_st> functions;
thread_local std::vector<CUcontext> stack;
thread_local char last_launch[1024];

CUcontext current() { return stack.empty() ? nullptr : stack.back(); }

}  // namespace

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return index < 2 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  if (!kAttributes.count(which)) return CUDA_ERROR_INVALID_VALUE;
  *value = kAttributes.at(which)[device];
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current();
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = current();
  stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  if (memcmp(image, "\177ELF", 4)) return CUDA_ERROR_INVALID_IMAGE;
  *module = &modules.emplace_back(CUmod_st{current()});
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = &functions.emplace_back(CUfunc_st{module->context, name, 48 << 10, -1});
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  if (which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    function->shared_limit = value;
  } else if (which == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
    function->carveout = value;
  } else {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments, void** extra) {
  if (function->context != current()) return CUDA_ERROR_INVALID_CONTEXT;
  if (extra || !c->gridDimX || int(c->sharedMemBytes) > function->shared_limit) return CUDA_ERROR_INVALID_VALUE;
  const bool starts_early = c->numAttrs == 1 && c->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                            c->attrs->value.programmaticStreamSerializationAllowed == 1;
  if (c->numAttrs && !starts_early) return CUDA_ERROR_INVALID_VALUE;
  size_t params[2];  // every probe takes two pointers
  memcpy(params, arguments[0], sizeof params);
  snprintf(last_launch, sizeof last_launch,
           R"({"name": "%s", "grid": [%u, %u, %u], "block": [%u, %u, %u], "shared": %u, "carveout": %d, )"
           R"("stream": %zu, "starts_early": %d, "params": [%zu, %zu]})",
           function->name.c_str(), c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
           c->sharedMemBytes, function->carveout, size_t(c->hStream), starts_early, params[0], params[1]);
  return CUDA_SUCCESS;
}

// The map holds the arguments that vary. The others must be as csrc/ptx/barriers.cuh assumes.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* tile,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  const bool is_dense = steps[0] == 1 && steps[1] == 1 && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE;
  if (size_t(map) % 64 || type != CU_TENSOR_MAP_DATA_TYPE_UINT16 || rank != 2 || tile[0] != 64 || !is_dense ||
      swizzle != CU_TENSOR_MAP_SWIZZLE_128B || fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  *map = {{size_t(address), sizes[1], sizes[0], strides[0], tile[1]}};
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult status, const char** name) {
  *name = status == CUDA_ERROR_INVALID_VALUE ? "CUDA_ERROR_INVALID_VALUE" : nullptr;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult status, const char** meaning) {
  *meaning = status == CUDA_ERROR_INVALID_VALUE ? "invalid argument" : nullptr;
  return *meaning ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

extern "C" const char* fake_last_launch() { return last_launch; }
extern "C" int fake_modules() { return modules.size(); }
extern "C" int fake_contexts_pushed() { return stack.size(); }
