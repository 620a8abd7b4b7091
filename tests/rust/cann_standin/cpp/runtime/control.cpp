// The common path of every exported function, and the controls that tests use.
#include <algorithm>
#include <atomic>
#include <cctype>
#include <chrono>
#include <cstdlib>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "runtime/runtime.h"

namespace standin {
namespace {

struct PlannedFailure {
  std::string function;
  uint64_t skipped;
  int32_t status;
  bool lasts = false;
};

struct State {
  std::mutex mutex;
  std::string soc_name = std::getenv("CANN_STANDIN_CHIP") ? std::getenv("CANN_STANDIN_CHIP") : "Ascend910B3";
  bool computing = true;
  Journal journal;
  LiveCounts live;
  std::optional<PlannedFailure> failure;
  // Never erased, since a thread may be waiting on one.
  std::map<std::string, std::atomic<uint64_t>, std::less<>> delays;
};

// Never destroyed: torch_npu still calls in from its own exit handlers.
State& state() {
  static State& state = *new State;
  return state;
}

thread_local char recent_error[1024];

template <class Body>
auto locked(Body body) {
  std::lock_guard lock(state().mutex);
  return body(state());
}

void fail_if_planned(const char* name) {
  auto& failure = state().failure;
  if (!failure || !(failure->function.empty() || failure->function == name)) return;
  if (failure->lasts) fail(failure->status, "injected failure");
  if (failure->skipped-- > 0) return;
  fail(std::exchange(failure, std::nullopt)->status, "injected failure");
}

std::string json(const std::string& text) {
  std::string quoted = "\"";
  for (unsigned char c : text) quoted += c == '"' || c == '\\' || !std::isprint(c) ? '?' : static_cast<char>(c);
  return quoted + '"';
}

std::string json(const RecordedArgument& argument);
std::string json(const RecordedLaunch& launch);

template <class Item>
std::string json(const std::vector<Item>& items) {
  std::string list;
  for (const Item& item : items) list += (list.empty() ? "" : ",") + json(item);
  return "[" + list + "]";
}

std::string json(const RecordedArgument& argument) {
  return "{\"name\":" + json(argument.name) + ",\"c_type\":" + json(argument.c_type) +
         ",\"value\":" + json(argument.value) + ",\"layout\":" + json(argument.layout) +
         ",\"address\":" + std::to_string(argument.address) + "}";
}

std::string json(const RecordedLaunch& launch) {
  return "{\"name\":" + json(launch.name) + ",\"package\":" + json(launch.package) +
         ",\"arguments\":" + json(launch.arguments) + ",\"stream\":" + std::to_string(launch.stream) +
         ",\"device\":" + std::to_string(launch.device) +
         ",\"workspace_size\":" + std::to_string(launch.workspace_size) + ",\"cores\":[" +
         std::to_string(launch.cores[0]) + "," + std::to_string(launch.cores[1]) + "]}";
}

}  // namespace

void fail(int32_t status, const std::string& message) { throw Error{status, message}; }

void violation(const std::string& message) {
  journal().violations.push_back(message);
  fail(ACLNN_ERR_PARAM_INVALID, message);
}

int32_t api(const char* name, const std::function<void()>& body, Fallible fallible) {
  std::unique_lock lock(state().mutex);
  if (computing()) journal().calls.emplace_back(name);
  if (auto delay = state().delays.find(name); delay != state().delays.end()) {
    const auto start = std::chrono::steady_clock::now();
    lock.unlock();
    while (std::chrono::steady_clock::now() < start + std::chrono::microseconds(delay->second)) continue;
    lock.lock();
  }
  try {
    if (fallible == Fallible::kYes) fail_if_planned(name);
    body();
    return ACL_SUCCESS;
  } catch (const Error& error) {
    snprintf(recent_error, sizeof recent_error, "EZ%d: %s: %s", error.status, name, error.message.c_str());
    return error.status;
  }
}

void with_lock(const std::function<void()>& body) {
  locked([&](State&) { body(); });
}

Chip chip() {
  const std::string& name = soc_name();
  if (name.starts_with("Ascend950") || name.starts_with("Ascend910_95")) return k950;
  if (name.starts_with("Ascend910_93")) return kA3;
  // Plain "Ascend910B" is a first-generation part; the A2 names go on with a digit.
  if (name.starts_with("Ascend910B") && name.size() > 10) return kA2;
  return name.starts_with("Ascend910") ? k910 : kOther;
}

Release release() {
  static const Release chosen = [] {
    const std::string names[] = {"January", "March", "June", "August", "Later"};
    const char* name = std::getenv("CANN_STANDIN_RELEASE");
    const auto found = std::ranges::find(names, name ? name : "August");
    if (found == std::end(names)) violation("CANN_STANDIN_RELEASE names no release");
    return static_cast<Release>(found - names);
  }();
  return chosen;
}

const std::string& soc_name() { return state().soc_name; }
bool computing() { return state().computing; }
Journal& journal() { return state().journal; }
LiveCounts& live() { return state().live; }

}  // namespace standin

using namespace standin;

extern "C" {

// Per thread. Reading clears it, and the next read overwrites the returned text.
const char* aclGetRecentErrMsg() {
  thread_local char returned[sizeof recent_error];
  snprintf(returned, sizeof returned, "%s", recent_error);
  recent_error[0] = '\0';
  return returned[0] ? returned : nullptr;
}

const char* aclrtGetSocName() { return soc_name().c_str(); }

void standinReset() {
  locked([](State& state) {
    state.journal = {};
    state.failure.reset();
    for (auto& [function, delay] : state.delays) delay = 0;
    state.computing = true;
    forget_fills();
  });
}

void standinSetChip(const char* soc_name) {
  locked([&](State& state) { state.soc_name = soc_name; });
}

void standinSetComputing(bool computing) {
  locked([&](State& state) { state.computing = computing; });
}

void standinFail(const char* function, uint64_t skipped, int32_t status) {
  locked([&](State& state) { state.failure = PlannedFailure{function, skipped, status}; });
}

void standinBreak(const char* function, int32_t status) {
  locked([&](State& state) { state.failure = PlannedFailure{function, 0, status, true}; });
}

bool standinFailurePending() {
  return locked([](State& state) { return state.failure.has_value(); });
}

void standinDelay(const char* function, uint64_t microseconds) {
  locked([&](State& state) { state.delays[function] = microseconds; });
}

uint64_t standinLiveDescriptors() {
  return locked([](State& state) { return state.live.descriptors; });
}

uint64_t standinLiveExecutors() {
  return locked([](State& state) { return state.live.executors; });
}

uint64_t standinLiveAllocations() {
  return locked([](State& state) { return state.live.allocations; });
}

uint64_t standinQueuedTasks() {
  return locked([](State& state) { return state.live.tasks; });
}

void standinCopyJournal(Journal* journal) {
  locked([&](State& state) { *journal = state.journal; });
}

const char* standinJournalJson() {
  thread_local std::string text;
  text = locked([](State& state) {
    return "{\"launches\":" + json(state.journal.launches) + ",\"calls\":" + json(state.journal.calls) +
           ",\"violations\":" + json(state.journal.violations) + "}";
  });
  return text.c_str();
}
}
