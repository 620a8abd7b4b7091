// What tests may ask of the stand-in. libascendcl.so exports these beside CANN's own functions.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace standin {

struct RecordedArgument {
  std::string name;
  std::string c_type;
  std::string value;     // null, bf16[2,64,128], [128,128], 2048, 0.5, true, BSND
  std::string layout;    // tensors: strides, offset, format and storage
  uint64_t address = 0;  // tensors: the first element
};

struct RecordedLaunch {
  std::string name;
  std::string package;
  std::vector<RecordedArgument> arguments;
  uint64_t stream = 0;
  int32_t device = 0;
  uint64_t workspace_size = 0;
  uint32_t cores[2] = {};  // the calling thread's limit on cube cores in each of the two calls, or 0
};

struct Journal {
  std::vector<RecordedLaunch> launches;
  std::vector<std::string> calls;       // every CANN function called, in order
  std::vector<std::string> violations;  // misuse that real CANN would not report
};

}  // namespace standin

extern "C" {
/// Clears the journal, planned failures, delays and the record of fills, and turns computing back on.
void standinReset();
void standinSetChip(const char* soc_name);
/// With `false`, calls keep their protocol but decode, record and compute nothing.
void standinSetComputing(bool computing);
/// Lets `skipped` calls of `function` pass and fails the next. An empty name stands for any fallible function.
void standinFail(const char* function, uint64_t skipped, int32_t status);
/// Fails every call of `function`, for a caller that tries again.
void standinBreak(const char* function, int32_t status);
bool standinFailurePending();
/// Holds up the calling thread at the start of every call of `function`. It spins, as a real launch keeps its core
/// busy. A shorter delay also lets go of a thread that is being held.
void standinDelay(const char* function, uint64_t microseconds);
uint64_t standinLiveDescriptors();
uint64_t standinLiveExecutors();
uint64_t standinLiveAllocations();
/// Tasks that are queued on some stream and have not run.
uint64_t standinQueuedTasks();
void standinCopyJournal(standin::Journal* journal);
/// The journal as JSON, valid until the calling thread asks again.
const char* standinJournalJson();
}
