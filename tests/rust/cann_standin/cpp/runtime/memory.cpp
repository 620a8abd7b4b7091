// Device memory, copies and fills.
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>

#include "runtime/runtime.h"

namespace standin {
namespace {

constexpr size_t kDeviceBytes = size_t{4} << 30;

auto& blocks = *new std::map<uintptr_t, std::shared_ptr<Block>>;
size_t allocated_bytes = 0;

void allocate(void** pointer, size_t size) {
  const int32_t device = current_device();
  if (size == 0) fail(ACL_ERROR_INVALID_PARAM, "size is 0");
  if (size > kDeviceBytes - allocated_bytes) fail(ACL_ERROR_RT_MEMORY_ALLOCATION, "out of device memory");
  void* reserved = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (reserved == MAP_FAILED) fail(ACL_ERROR_RT_MEMORY_ALLOCATION, "out of address space");
  const auto address = reinterpret_cast<uintptr_t>(reserved);
  blocks[address] =
      std::make_shared<Block>(Block{address, device, std::vector<uint8_t>(size, kPoison), std::vector<bool>(size)});
  allocated_bytes += size;
  ++live().allocations;
  *pointer = reserved;
}

std::function<void()> copy_task(void* to, size_t capacity, const void* from, size_t size, aclrtMemcpyKind kind) {
  if (size > capacity) fail(ACL_ERROR_INVALID_PARAM, "count exceeds destMax");
  if (size == 0) return [] {};
  Region target, source;
  if (kind == ACL_MEMCPY_HOST_TO_DEVICE || kind == ACL_MEMCPY_DEVICE_TO_DEVICE) target = device_region(to, size, "dst");
  if (kind == ACL_MEMCPY_DEVICE_TO_HOST || kind == ACL_MEMCPY_DEVICE_TO_DEVICE) {
    source = device_region(from, size, "src");
  }
  // Host memory is read when the task runs, as a DMA engine would.
  return [=] {
    std::memmove(target.block ? target.host() : to, source.block ? source.host() : from, size);
    if (target.block) target.mark_prepared();
  };
}

std::function<void()> fill_task(void* to, size_t capacity, int32_t value, size_t size) {
  if (size > capacity) fail(ACL_ERROR_INVALID_PARAM, "count exceeds maxCount");
  return [=, target = device_region(to, size, "devPtr")] {
    std::memset(target.host(), value, size);
    target.mark_prepared();
  };
}

void refuse_during_capture() {
  if (any_stream_capturing()) fail(ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT, "not allowed during a capture");
}

}  // namespace

uint8_t* Region::host() const {
  if (block->freed) fail(ACL_ERROR_RT_AICORE_EXCEPTION, "memory was freed before the stream reached its user");
  return block->bytes.data() + offset;
}

void Region::mark_prepared() const { std::fill_n(block->prepared.begin() + offset, size, true); }

void forget_fills() {
  for (const auto& [address, block] : blocks) block->prepared.assign(block->bytes.size(), false);
}

Region device_region(const void* address, size_t size, const std::string& what) {
  const auto start = reinterpret_cast<uintptr_t>(address);
  if (auto after = blocks.upper_bound(start); after != blocks.begin()) {
    const auto& block = std::prev(after)->second;
    const size_t offset = start - block->address, capacity = block->bytes.size();
    if (offset <= capacity && size <= capacity - offset) return {block, offset, size};
  }
  violation(what + " does not lie in device memory");
}

}  // namespace standin

using namespace standin;

extern "C" {

aclError aclrtMalloc(void** pointer, size_t size, int32_t) {
  return api(__func__, [&] { allocate(pointer, size); });
}

aclError aclrtMallocAlign32(void** pointer, size_t size, int32_t) {
  return api(__func__, [&] { allocate(pointer, size); });
}

aclError aclrtFree(void* pointer) {
  const auto release = [&] {
    const auto found = blocks.find(reinterpret_cast<uintptr_t>(pointer));
    if (found == blocks.end()) violation("aclrtFree of an unknown pointer");
    found->second->freed = true;
    allocated_bytes -= found->second->bytes.size();
    munmap(pointer, found->second->bytes.size());
    blocks.erase(found);
    --live().allocations;
  };
  return api(__func__, release, Fallible::kNo);
}

aclError aclrtMallocHost(void** pointer, size_t size) {
  return api(__func__, [&] {
    if (posix_memalign(pointer, 64, size) != 0) fail(ACL_ERROR_RT_MEMORY_ALLOCATION, "out of host memory");
  });
}

aclError aclrtFreeHost(void* pointer) {
  return api(__func__, [&] { std::free(pointer); }, Fallible::kNo);
}

aclError aclrtGetMemInfo(int32_t, size_t* free, size_t* total) {
  return api(__func__, [&] {
    *free = kDeviceBytes - allocated_bytes;
    *total = kDeviceBytes;
  });
}

// Like the real function, this waits for no stream.
aclError aclrtMemcpy(void* to, size_t capacity, const void* from, size_t size, aclrtMemcpyKind kind) {
  return api(__func__, [&] {
    refuse_during_capture();
    copy_task(to, capacity, from, size, kind)();
  });
}

aclError aclrtMemcpyAsync(void* to, size_t capacity, const void* from, size_t size, aclrtMemcpyKind kind,
                          aclrtStream stream) {
  return api(__func__, [&] { enqueue(stream, copy_task(to, capacity, from, size, kind)); });
}

aclError aclrtMemset(void* to, size_t capacity, int32_t value, size_t size) {
  return api(__func__, [&] {
    refuse_during_capture();
    fill_task(to, capacity, value, size)();
  });
}

aclError aclrtMemsetAsync(void* to, size_t capacity, int32_t value, size_t size, aclrtStream stream) {
  return api(__func__, [&] { enqueue(stream, fill_task(to, capacity, value, size)); });
}
}
