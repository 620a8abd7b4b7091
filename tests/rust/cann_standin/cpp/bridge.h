// Rust's view of the stand-in. It is loaded on first use, so that a test can also run without any CANN in its process.
#pragma once

#include "rust/cxx.h"

namespace standin::bridge {

struct Launch;
struct Live;

void reset();
void set_chip(rust::Str soc_name);
void set_computing(bool computing);
void fail(rust::Str function, uint64_t skipped, int32_t status);
bool failure_pending();
Live live();
rust::Vec<Launch> launches();
rust::Vec<rust::String> calls();
rust::Vec<rust::String> violations();

// These throw the runtime's message when it reports an error.
void set_device(int32_t device);
size_t allocate(size_t size);
void release(size_t address);
void upload(size_t address, rust::Slice<const uint8_t> bytes);
void download(size_t address, rust::Slice<uint8_t> bytes);
size_t create_stream();
void destroy_stream(size_t stream);
void synchronize(size_t stream);
void begin_capture(size_t stream);
size_t end_capture(size_t stream);
void replay(size_t graph, size_t stream);
void destroy_graph(size_t graph);

}  // namespace standin::bridge
