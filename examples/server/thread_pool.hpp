// The server's own threads. Any number of callers may be inside parallel_for at once.

#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

class ThreadPool {
 public:
  explicit ThreadPool(std::size_t helpers) {
    for (std::size_t at = 0; at < helpers; at++) threads_.emplace_back([this] { help(); });
  }

  ~ThreadPool() {
    {
      std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    work_.notify_all();
    for (auto& thread : threads_) thread.join();
  }

  // The caller works on its own job too, so a call finishes even when every helper is busy with another.
  void parallel_for(std::size_t count, const std::function<void(std::size_t)>& task) {
    if (count == 0) return;
    Job job{task, count};
    std::unique_lock lock(mutex_);
    open_.push_back(&job);
    work_.notify_all();
    while (job.started < count) run_next(job, lock);
    job.done.wait(lock, [&] { return job.finished == count; });
  }

 private:
  struct Job {
    const std::function<void(std::size_t)>& task;
    std::size_t count, started = 0, finished = 0;
    std::condition_variable done{};
  };

  void run_next(Job& job, std::unique_lock<std::mutex>& lock) {
    const std::size_t index = job.started++;
    if (job.started == job.count) open_.erase(std::find(open_.begin(), open_.end(), &job));
    lock.unlock();
    job.task(index);
    lock.lock();
    // Under the lock, since the job ends as soon as its caller sees this.
    if (++job.finished == job.count) job.done.notify_one();
  }

  void help() {
    std::unique_lock lock(mutex_);
    while (true) {
      work_.wait(lock, [&] { return stopping_ || !open_.empty(); });
      if (stopping_) return;
      run_next(*open_.front(), lock);
    }
  }

  std::mutex mutex_;
  std::condition_variable work_;
  std::deque<Job*> open_;  // Jobs with tasks that nobody has started.
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};
