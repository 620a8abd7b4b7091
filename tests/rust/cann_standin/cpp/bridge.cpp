#include "bridge.h"

#include <dlfcn.h>

#include <stdexcept>

#include "acl.h"
#include "cann_standin/src/bridge.rs.h"
#include "control.h"

namespace standin::bridge {
namespace {

template <class Function>
Function* find(const char* name) {
  static void* const library = dlopen(STANDIN_HOME "/lib64/libascendcl.so", RTLD_NOW);
  void* symbol = library ? dlsym(library, name) : nullptr;
  if (!symbol) throw std::runtime_error(std::string("the stand-in lacks ") + name);
  return reinterpret_cast<Function*>(symbol);
}

#define CONTROL(name) find<decltype(name)>(#name)

template <class... Arguments>
void acl(const char* name, Arguments... arguments) {
  if (find<aclError(Arguments...)>(name)(arguments...) == ACL_SUCCESS) return;
  throw std::runtime_error(find<const char*()>("aclGetRecentErrMsg")());
}

void* handle(size_t address) { return reinterpret_cast<void*>(address); }

Journal journal() {
  Journal journal;
  CONTROL(standinCopyJournal)(&journal);
  return journal;
}

rust::Vec<rust::String> strings(const std::vector<std::string>& texts) {
  rust::Vec<rust::String> result;
  for (const std::string& text : texts) result.push_back(text);
  return result;
}

}  // namespace

void reset() {
  find<aclError(const char*)>("aclInit")(nullptr);
  find<const char*()>("aclGetRecentErrMsg")();
  CONTROL(standinReset)();
}

void set_chip(rust::Str soc_name) { CONTROL(standinSetChip)(std::string(soc_name).c_str()); }
void set_computing(bool computing) { CONTROL(standinSetComputing)(computing); }

void fail(rust::Str function, uint64_t skipped, int32_t status) {
  CONTROL(standinFail)(std::string(function).c_str(), skipped, status);
}

bool failure_pending() { return CONTROL(standinFailurePending)(); }

Live live() {
  return {CONTROL(standinLiveDescriptors)(), CONTROL(standinLiveExecutors)(), CONTROL(standinLiveAllocations)(),
          CONTROL(standinQueuedTasks)()};
}

rust::Vec<Launch> launches() {
  rust::Vec<Launch> result;
  for (const RecordedLaunch& launch : journal().launches) {
    rust::Vec<Argument> arguments;
    for (const auto& [name, c_type, value, layout, address] : launch.arguments) {
      arguments.push_back({name, c_type, rust::String::lossy(value), layout, address});
    }
    result.push_back({launch.name, launch.package, arguments, launch.stream, launch.device, launch.workspace_size});
  }
  return result;
}

rust::Vec<rust::String> calls() { return strings(journal().calls); }
rust::Vec<rust::String> violations() { return strings(journal().violations); }

void set_device(int32_t device) { acl("aclrtSetDevice", device); }

size_t allocate(size_t size) {
  void* address = nullptr;
  acl("aclrtMalloc", &address, size, int32_t{0});
  return reinterpret_cast<size_t>(address);
}

void release(size_t address) { acl("aclrtFree", handle(address)); }

void upload(size_t address, rust::Slice<const uint8_t> bytes) {
  acl("aclrtMemcpy", handle(address), bytes.size(), bytes.data(), bytes.size(), ACL_MEMCPY_HOST_TO_DEVICE);
}

void download(size_t address, rust::Slice<uint8_t> bytes) {
  acl("aclrtMemcpy", bytes.data(), bytes.size(), handle(address), bytes.size(), ACL_MEMCPY_DEVICE_TO_HOST);
}

size_t create_stream() {
  void* stream = nullptr;
  acl("aclrtCreateStream", &stream);
  return reinterpret_cast<size_t>(stream);
}

void destroy_stream(size_t stream) { acl("aclrtDestroyStream", handle(stream)); }
void synchronize(size_t stream) { acl("aclrtSynchronizeStream", handle(stream)); }
void begin_capture(size_t stream) { acl("aclmdlRICaptureBegin", handle(stream), int32_t{0}); }

size_t end_capture(size_t stream) {
  void* graph = nullptr;
  acl("aclmdlRICaptureEnd", handle(stream), &graph);
  return reinterpret_cast<size_t>(graph);
}

void replay(size_t graph, size_t stream) { acl("aclmdlRIExecuteAsync", handle(graph), handle(stream)); }
void destroy_graph(size_t graph) { acl("aclmdlRIDestroy", handle(graph)); }

}  // namespace standin::bridge
