// As much of CANN as a hand-written wrapper needs to get through its argument checks. The strings are as in
// services.cpp.
#define _GLIBCXX_USE_CXX11_ABI 0

#include "wrappers.h"

#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <string>

struct aclTensor;
struct aclOpExecutor;

namespace l0op {
const aclTensor* Contiguous(const aclTensor*, aclOpExecutor*) { throw makers::ChecksPassed(); }
}  // namespace l0op

/// The wrapper owns an executor, which it deletes through a virtual destructor.
struct UniqueExecutor {
  struct Executor {
    virtual ~Executor() = default;
  };
  const void* virtual_functions;
  const char* name;
  Executor* executor;

  UniqueExecutor(const char* function);
};

UniqueExecutor::UniqueExecutor(const char* function) : name(function), executor(new Executor) {}

int CheckLogLevelInner(int, int level) { return level == makers::kErrorLevel; }

void DlogRecordInner(int, int, const char* format, ...) { REPORT_FORMATTED(format); }

namespace op {

struct PlatformInfo {
  uint32_t GetCubeCoreNum() const;
  uint32_t GetVectorCoreNum() const;
  const std::string& GetSocLongVersion() const;
};

uint32_t PlatformInfo::GetCubeCoreNum() const { return makers::cube_cores(); }
uint32_t PlatformInfo::GetVectorCoreNum() const { return 2 * GetCubeCoreNum(); }

const std::string& PlatformInfo::GetSocLongVersion() const {
  thread_local std::string name;
  return name = makers::soc_name();
}

const PlatformInfo& GetCurrentPlatformInfo() {
  static const PlatformInfo platform;
  return platform;
}

namespace internal {
std::string GetLogApiInfo() { return ""; }
}  // namespace internal

}  // namespace op
