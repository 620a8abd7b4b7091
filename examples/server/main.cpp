// Prefill and decoding without PyTorch. Each request has a thread, and all share one paged cache and one thread pool.

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cstdio>
#include <future>
#include <map>
#include <numeric>
#include <string>

#include "reference.hpp"
#include "request.hpp"
#include "thread_pool.hpp"

namespace {

using Clock = std::chrono::steady_clock;

constexpr int kChunk = 256;

struct Options {
  int requests = 4;
  int context = 4096;  // Tokens in the longest prompt. The others have down to half as many.
  int steps = 200;
  int threads = std::max(1u, std::thread::hardware_concurrency());  // The most that one call uses.
};

Options parse(int argc, char** argv) {
  Options options;
  const std::map<std::string, std::pair<int*, int>> limits{{"--requests", {&options.requests, 256}},
                                                           {"--context", {&options.context, 1 << 20}},
                                                           {"--steps", {&options.steps, 1 << 20}},
                                                           {"--threads", {&options.threads, 256}}};
  for (int at = 1; at < argc; at += 2) {
    const auto option = limits.find(argv[at]);
    require(option != limits.end() && at + 1 < argc, "the options are --requests, --context, --steps and --threads N");
    const auto [value, limit] = option->second;
    const char *text = argv[at + 1], *end = text + std::strlen(text);
    const auto parsed = std::from_chars(text, end, *value);
    if (parsed.ec != std::errc() || parsed.ptr != end || *value < 1 || *value > limit) {
      throw std::runtime_error(option->first + " is " + text + ", but must be from 1 to " + std::to_string(limit));
    }
  }
  return options;
}

double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

// Gives the time that each step spent in the operators.
std::vector<double> decode(Request& request, const mie::Context& context, int steps) {
  std::vector<double> latencies;
  for (int step = 0; step < steps; step++) {
    Step& calls = request.project(1);
    const auto start = Clock::now();
    calls.run(context);
    latencies.push_back(milliseconds_since(start));
  }
  return latencies;
}

void serve(const Options& options) {
  // Pages are dealt out shuffled, as a long-running allocator would leave them.
  const int pages_each = (options.context + options.steps + kPageSize - 1) / kPageSize;
  std::vector<std::int32_t> pages(pages_each * options.requests);
  std::iota(pages.begin(), pages.end(), 0);
  std::shuffle(pages.begin(), pages.end(), std::minstd_rand());
  Cache cache(pages.size());

  std::vector<Request> requests;
  for (int at = 0; at < options.requests; at++) {
    const auto first = pages.begin() + at * pages_each;
    requests.emplace_back(cache, std::vector(first, first + pages_each), at + 1);
  }

  ThreadPool pool(options.threads - 1);
  const mie::Context context(options.threads, pool);
  std::printf("mie_ops %s on %s: %d requests of up to %d tokens, %d steps each, up to %d threads a call\n",
              mie_version(), mie_cpu_isa(), options.requests, options.context, options.steps, options.threads);

  double prefilled = 0, prefill_time = 0;
  for (int at = 0; at < options.requests; at++) {
    const int prompt = options.context - at * options.context / (2 * options.requests);
    for (Request& request = requests[at]; request.tokens() < prompt;) {
      Step& calls = request.project(std::min(kChunk, prompt - request.tokens()));
      const auto start = Clock::now();
      calls.run(context);
      prefill_time += milliseconds_since(start);
    }
    prefilled += prompt;
  }
  std::printf("prefill     %.0f tokens/s through one layer\n", 1e3 * prefilled / prefill_time);

  const auto start = Clock::now();
  std::vector<std::future<std::vector<double>>> running;
  for (Request& request : requests) {
    running.push_back(std::async(std::launch::async, decode, std::ref(request), std::cref(context), options.steps));
  }
  std::vector<double> latencies;
  for (auto& result : running) {
    for (const double latency : result.get()) latencies.push_back(latency);
  }
  const double seconds = milliseconds_since(start) / 1e3;

  std::sort(latencies.begin(), latencies.end());
  const auto percentile = [&](std::size_t percent) { return latencies[(latencies.size() * percent + 99) / 100 - 1]; };
  std::printf("decoding    %.0f tokens/s through one layer\n", latencies.size() / seconds);
  std::printf("latency     p50 %.2f ms, p90 %.2f ms, p99 %.2f ms, max %.2f ms\n", percentile(50), percentile(90),
              percentile(99), percentile(100));

  for (const Request& request : requests) check_step(request);
  std::puts("checked     every request's last step matches a double-precision reference");
}

}  // namespace

int main(int argc, char** argv) {
  try {
    serve(parse(argc, argv));
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "server: %s\n", error.what());
    return 1;
  }
}
