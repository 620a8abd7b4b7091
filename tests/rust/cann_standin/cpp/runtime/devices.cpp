// Initialisation, the deterministic mode, and each thread's current device.
#include "runtime/runtime.h"

namespace standin {
namespace {

constexpr int32_t kDeterministicOption = 0;

bool initialised = false;
int64_t deterministic = 0;
int32_t contexts[kDeviceCount] = {0, 1};
thread_local int32_t* current_context = nullptr;

}  // namespace

bool is_deterministic() { return deterministic != 0; }

int32_t current_device() {
  if (!current_context) fail(ACL_ERROR_RT_CONTEXT_NULL, "this thread has no current context");
  return *current_context;
}

}  // namespace standin

using namespace standin;

extern "C" {

aclError aclInit(const char*) {
  return api(__func__, [] {
    if (initialised) fail(ACL_ERROR_REPEAT_INITIALIZE, "already initialised");
    initialised = true;
  });
}

aclError aclFinalize() {
  return api(__func__, [] { initialised = false; });
}

aclError aclrtGetDeviceCount(uint32_t* count) {
  return api(__func__, [&] { *count = kDeviceCount; });
}

aclError aclrtSetDevice(int32_t device) {
  return api(__func__, [&] {
    if (device < 0 || device >= kDeviceCount) fail(ACL_ERROR_RT_INVALID_DEVICEID, "no such device");
    current_context = &contexts[device];
  });
}

aclError aclrtResetDevice(int32_t) {
  return api(__func__, [] { current_context = nullptr; });
}

aclError aclrtGetDevice(int32_t* device) {
  return api(__func__, [&] { *device = current_device(); });
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  return api(__func__, [&] { *context = &contexts[current_device()]; });
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  return api(__func__, [&] {
    if (context != &contexts[0] && context != &contexts[1]) fail(ACL_ERROR_INVALID_PARAM, "unknown context");
    current_context = static_cast<int32_t*>(context);
  });
}

aclError aclrtGetSysParamOpt(int32_t option, int64_t* value) {
  return api(__func__, [&] { *value = option == kDeterministicOption ? deterministic : 0; });
}

aclError aclrtSetSysParamOpt(int32_t option, int64_t value) {
  return api(__func__, [&] { deterministic = option == kDeterministicOption ? value : deterministic; });
}

aclError aclrtCtxGetSysParamOpt(int32_t option, int64_t* value) { return aclrtGetSysParamOpt(option, value); }

aclError aclrtCtxSetSysParamOpt(int32_t option, int64_t value) { return aclrtSetSysParamOpt(option, value); }
}
