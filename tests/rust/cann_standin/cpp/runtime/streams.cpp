// Streams, events and graph capture.
//
// Work runs as late as the rules allow: only when the host, or another stream, waits for it. A missing wait therefore
// gives a stale result every time instead of now and then.
#include <deque>
#include <map>
#include <optional>
#include <utility>

#include "runtime/runtime.h"

namespace standin {
namespace {

using Task = std::function<void()>;
using Graph = std::vector<Task>;

struct Stream {
  int32_t device = 0;
  std::deque<Task> queue;
  uint64_t started = 0;
  uint32_t cube_cores = 0;
  std::optional<Error> fault;
  std::shared_ptr<Graph> capture;

  uint64_t submitted() const { return started + queue.size(); }

  void run_until(uint64_t count) {
    while (started < count) {
      const Task task = std::move(queue.front());
      queue.pop_front();
      ++started;
      --live().tasks;
      try {
        if (!fault) task();
      } catch (const Error& error) {
        fault = Error{ACL_ERROR_RT_AICORE_EXCEPTION, error.message};
      }
    }
  }

  void synchronize() {
    if (capture) fail(ACL_ERROR_RT_STREAM_CAPTURED, "the stream is being captured");
    run_until(submitted());
    if (fault) throw *std::exchange(fault, std::nullopt);
  }
};

struct Event {
  std::shared_ptr<Stream> stream;
  uint64_t position = 0;
  std::shared_ptr<Graph> capture;

  void complete() const {
    if (stream) stream->run_until(position);
  }
};

template <class Object>
auto& handles = *new std::map<void*, std::shared_ptr<Object>>;

template <class Object>
void* publish(std::shared_ptr<Object> object) {
  return handles<Object>.emplace(object.get(), object).first->first;
}

template <class Object>
std::shared_ptr<Object> find(void* handle) {
  const auto found = handles<Object>.find(handle);
  if (found == handles<Object>.end()) violation("unknown stream, event or graph handle");
  return found->second;
}

constexpr int32_t kCubeCores = 0;
thread_local uint32_t thread_cube_cores = 0;

void* create_stream() {
  auto stream = std::make_shared<Stream>();
  stream->device = current_device();
  return publish(stream);
}

/// A null handle means the current device's default stream.
std::shared_ptr<Stream> find_stream(aclrtStream handle) {
  static void* defaults[kDeviceCount];
  if (handle) return find<Stream>(handle);
  void*& stream = defaults[current_device()];
  return find<Stream>(stream ? stream : stream = create_stream());
}

void destroy_stream(aclrtStream handle) {
  const auto stream = find<Stream>(handle);
  stream->run_until(stream->submitted());
  handles<Stream>.erase(handle);
}

void synchronize_device() {
  for (const auto& [handle, stream] : handles<Stream>) {
    if (stream->device == current_device()) stream->synchronize();
  }
}

}  // namespace

void enqueue(aclrtStream handle, Task task) {
  const auto stream = find_stream(handle);
  if (stream->device != current_device()) fail(ACL_ERROR_RT_STREAM_CONTEXT, "the stream belongs to another context");
  if (!task) return;
  if (stream->capture) return stream->capture->push_back(std::move(task));
  stream->queue.push_back(std::move(task));
  ++live().tasks;
}

uint32_t thread_cores() { return thread_cube_cores; }

bool any_stream_capturing() {
  for (const auto& [handle, stream] : handles<Stream>) {
    if (stream->capture) return true;
  }
  return false;
}

}  // namespace standin

using namespace standin;

extern "C" {

aclError aclrtCreateStream(aclrtStream* stream) {
  return api(__func__, [&] { *stream = create_stream(); });
}

aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t, uint32_t) {
  return api(__func__, [&] { *stream = create_stream(); });
}

aclError aclrtDestroyStream(aclrtStream stream) {
  return api(__func__, [&] { destroy_stream(stream); }, Fallible::kNo);
}

aclError aclrtDestroyStreamForce(aclrtStream stream) {
  return api(__func__, [&] { destroy_stream(stream); }, Fallible::kNo);
}

aclError aclrtSetStreamResLimit(aclrtStream stream, int32_t type, uint32_t value) {
  return api(__func__, [&] {
    if (type == kCubeCores) find_stream(stream)->cube_cores = value;
  });
}

aclError aclrtUseStreamResInCurrentThread(aclrtStream stream) {
  return api(__func__, [&] { thread_cube_cores = find_stream(stream)->cube_cores; });
}

aclError aclrtGetResInCurrentThread(int32_t type, uint32_t* value) {
  return api(__func__, [&] { *value = type == kCubeCores ? thread_cube_cores : 0; });
}

aclError aclrtSynchronizeStream(aclrtStream stream) {
  return api(__func__, [&] { find_stream(stream)->synchronize(); });
}

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t) {
  return api(__func__, [&] { find_stream(stream)->synchronize(); });
}

aclError aclrtSynchronizeDevice() { return api(__func__, synchronize_device); }

aclError aclrtSynchronizeDeviceWithTimeout(int32_t) { return api(__func__, synchronize_device); }

aclError aclrtCreateEventWithFlag(aclrtEvent* event, uint32_t) {
  return api(__func__, [&] { *event = publish(std::make_shared<Event>()); });
}

aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t) {
  return api(__func__, [&] { *event = publish(std::make_shared<Event>()); });
}

aclError aclrtDestroyEvent(aclrtEvent event) {
  return api(__func__, [&] { handles<Event>.erase(event); }, Fallible::kNo);
}

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream handle) {
  return api(__func__, [&] {
    const auto stream = find_stream(handle);
    *find<Event>(event) = {stream, stream->submitted(), stream->capture};
  });
}

aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent handle) {
  return api(__func__, [&] {
    const Event event = *find<Event>(handle);
    // Waiting on a captured event joins the capture, whose tasks replay in the order they were issued.
    if (event.capture && event.stream->capture == event.capture) {
      find_stream(stream)->capture = event.capture;
    } else {
      enqueue(stream, [event] { event.complete(); });
    }
  });
}

aclError aclrtSynchronizeEvent(aclrtEvent event) {
  return api(__func__, [&] { find<Event>(event)->complete(); });
}

// Polling must end, so it counts as waiting.
aclError aclrtQueryEventStatus(aclrtEvent event, int32_t* complete) {
  return api(__func__, [&] {
    find<Event>(event)->complete();
    *complete = 1;
  });
}

aclError aclmdlRICaptureBegin(aclrtStream handle, int32_t) {
  return api(__func__, [&] {
    const auto stream = find<Stream>(handle);
    if (stream->capture) fail(ACL_ERROR_RT_STREAM_CAPTURED, "the stream is already being captured");
    publish(stream->capture = std::make_shared<Graph>());
  });
}

aclError aclmdlRICaptureGetInfo(aclrtStream handle, int32_t* active, aclmdlRI* graph) {
  return api(__func__, [&] {
    Graph* capture = find_stream(handle)->capture.get();
    if (active) *active = capture != nullptr;
    if (graph) *graph = capture;
  });
}

aclError aclmdlRICaptureEnd(aclrtStream handle, aclmdlRI* graph) {
  return api(__func__, [&] {
    const auto capture = find<Stream>(handle)->capture;
    if (!capture) fail(ACL_ERROR_INVALID_PARAM, "the stream is not being captured");
    for (const auto& [other, stream] : handles<Stream>) {
      if (stream->capture == capture) stream->capture.reset();
    }
    *graph = capture.get();
  });
}

aclError aclmdlRIExecuteAsync(aclmdlRI graph, aclrtStream stream) {
  return api(__func__, [&] {
    enqueue(stream, [tasks = find<Graph>(graph)] {
      for (const Task& task : *tasks) task();
    });
  });
}

aclError aclmdlRIDestroy(aclmdlRI graph) {
  return api(__func__, [&] { handles<Graph>.erase(graph); }, Fallible::kNo);
}
}
