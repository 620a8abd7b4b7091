// The host program's side of the bargain: it initialises ACL and owns the device, the stream and all device memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

// These are in CANN's <acl/acl.h>. Declaring them here lets the example build where only the libraries are installed.
extern "C" {
int aclInit(const char* config_path);
int aclFinalize();
int aclrtSetDevice(int32_t device);
int aclrtResetDevice(int32_t device);
int aclrtCreateStream(void** stream);
int aclrtDestroyStream(void* stream);
int aclrtSynchronizeStream(void* stream);
int aclrtMalloc(void** memory, size_t bytes, int policy);
int aclrtFree(void* memory);
int aclrtMemcpy(void* to, size_t capacity, const void* from, size_t bytes, int kind);
}

class Device {
 public:
  explicit Device(int32_t index) : index_(index) {
    check(aclInit(nullptr), "aclInit");
    check(aclrtSetDevice(index), "aclrtSetDevice");
    check(aclrtCreateStream(&stream_), "aclrtCreateStream");
  }

  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  ~Device() {
    // Memory must outlive the kernels that use it.
    aclrtSynchronizeStream(stream_);
    for (void* block : blocks_) aclrtFree(block);
    aclrtDestroyStream(stream_);
    aclrtResetDevice(index_);
    aclFinalize();
  }

  void* stream() const { return stream_; }
  void synchronize() { check(aclrtSynchronizeStream(stream_), "aclrtSynchronizeStream"); }

  // Lasts as long as the device. A server would hand out pieces of an arena, and rewind it after each step.
  void* allocate(size_t bytes) {
    void*& block = blocks_.emplace_back();
    check(aclrtMalloc(&block, bytes, kHugePagesFirst), "aclrtMalloc");
    return block;
  }

  void upload(void* to, const void* from, size_t bytes) {
    check(aclrtMemcpy(to, bytes, from, bytes, kHostToDevice), "aclrtMemcpy");
  }

  void download(void* to, const void* from, size_t bytes) {
    check(aclrtMemcpy(to, bytes, from, bytes, kDeviceToHost), "aclrtMemcpy");
  }

 private:
  static constexpr int kHugePagesFirst = 0, kHostToDevice = 1, kDeviceToHost = 2;

  static void check(int status, const char* function) {
    if (status != 0) throw std::runtime_error(std::string(function) + " failed with status " + std::to_string(status));
  }

  int32_t index_;
  void* stream_ = nullptr;
  std::vector<void*> blocks_;
};
