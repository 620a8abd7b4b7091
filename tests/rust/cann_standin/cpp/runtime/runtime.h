// The simulated machine behind libascendcl.so. Everything here is used under the lock that `api` takes.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "acl.h"
#include "control.h"

namespace standin {

/// Thrown to leave a call with a status, or a kernel with a device fault.
struct Error {
  int32_t status;
  std::string message;
};

[[noreturn]] void fail(int32_t status, const std::string& message);
/// Fails, and notes in the journal a misuse that on real CANN would corrupt memory instead.
[[noreturn]] void violation(const std::string& message);

enum class Fallible { kYes, kNo };

/// Runs the body of the exported function `name`: journal, delay, planned failure, lock and error text.
int32_t api(const char* name, const std::function<void()>& body, Fallible fallible = Fallible::kYes);
void with_lock(const std::function<void()>& body);

enum Chip : unsigned { kOther = 0, k910 = 1, kA2 = 2, kA3 = 4, k950 = 8 };

/// The makers' source tree of that month of 2026, which `CANN_STANDIN_RELEASE` names.
enum class Release { kJanuary, kMarch, kJune, kAugust, kLater };

Chip chip();
Release release();
const std::string& soc_name();
bool computing();
Journal& journal();

struct LiveCounts {
  uint64_t descriptors = 0, executors = 0, allocations = 0, tasks = 0;
};
LiveCounts& live();

constexpr int32_t kDeviceCount = 2;

/// The calling thread's device. Fails when the thread has no context.
int32_t current_device();

/// `ACL_OPT_DETERMINISTIC`, which most tilings read in place of their own argument.
bool is_deterministic();

/// Fresh memory holds this byte: NaN in f16 and e4m3, and huge in every other type.
constexpr uint8_t kPoison = 0x7f;

/// One allocation. Its device address is unreadable from the host, so a stray dereference crashes.
struct Block {
  uintptr_t address;
  int32_t device;
  std::vector<uint8_t> bytes;
  /// Per byte: set by a fill or a copy, and not yet handed to an operator as its output.
  std::vector<bool> prepared;
  bool freed = false;
};

struct Region {
  std::shared_ptr<Block> block;
  size_t offset = 0, size = 0;

  /// Faults when the memory was freed before the stream reached its user.
  uint8_t* host() const;
  void mark_prepared() const;
};

/// Fails unless `size` bytes from `address` lie inside one allocation.
Region device_region(const void* address, size_t size, const std::string& what);

/// An allocator above us reuses memory unseen, so an old fill would otherwise pass for a new one.
void forget_fills();

/// Queues `task`, which runs only when someone waits for the stream, or records it during a capture.
void enqueue(aclrtStream stream, std::function<void()> task);
bool any_stream_capturing();
/// The limit on cube cores that the calling thread has taken from a stream, or 0.
uint32_t thread_cores();

}  // namespace standin
