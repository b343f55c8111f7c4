// The CUDA runtime's functions for devices and errors. There is one device.

#include <cstdio>

#include "tests/emulator/machine.h"

using namespace strata::emulator;

namespace {

cudaDeviceProp properties(const Settings& settings) {
  cudaDeviceProp device{};
  std::snprintf(device.name, sizeof device.name, "Emulated GPU");
  device.totalGlobalMem = Memory::kDeviceBytes;
  device.major = settings.architecture / 10;
  device.minor = settings.architecture % 10;
  device.multiProcessorCount = 2;  // grids that are sized by it stay small, and their loops repeat
  device.warpSize = 32;
  device.maxThreadsPerBlock = 1024;
  device.maxThreadsPerMultiProcessor = 2048;
  device.sharedMemPerBlock = 48 << 10;
  device.hostRegisterSupported = 1;
  return device;
}

cudaError_t check_ordinal(int device) {
  return device == 0 ? cudaSuccess : fail_once(cudaErrorInvalidDevice);
}

}  // namespace

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return check_ordinal(device);
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* result, int device) {
  call_to_release(__func__, [&](Machine& machine) { *result = properties(machine.settings); });
  return check_ordinal(device);
}

cudaError_t cudaDeviceGetPCIBusId(char* address, int length, int device) {
  std::snprintf(address, length, "0000:E3:00.0");
  return check_ordinal(device);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (device != 0) return check_ordinal(device);
  return call(__func__, [&](Machine& machine) {
    const cudaDeviceProp own = properties(machine.settings);
    if (attribute == cudaDevAttrComputeCapabilityMajor) {
      *value = own.major;
    } else if (attribute == cudaDevAttrComputeCapabilityMinor) {
      *value = own.minor;
    } else if (attribute == cudaDevAttrMultiProcessorCount) {
      *value = own.multiProcessorCount;
    } else {
      require(attribute == cudaDevAttrHostRegisterSupported, "attribute {} is not emulated", int{attribute});
      *value = own.hostRegisterSupported;
    }
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  *attributes = {};
  attributes->maxThreadsPerBlock = properties({}).maxThreadsPerBlock;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() {
  return last_error(true);
}

cudaError_t cudaPeekAtLastError() {
  return last_error(false);
}

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaSuccess) return "no error";
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  if (error == cudaErrorInvalidDevice) return "invalid device ordinal";
  if (error == cudaErrorNotReady) return "device not ready";
  const char* text = fault_text();
  return text != nullptr ? text : "an error that has since been cleared";
}
