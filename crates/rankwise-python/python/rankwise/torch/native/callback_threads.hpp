// The threads that complete futures, and so run their callbacks. The library's never take the GIL.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

namespace rankwise {

// One serves all groups. Another starts only when tasks have waited behind callbacks, which may be
// waiting for them, and ends when it has had nothing to do for a while.
class CallbackThreads {
  public:
    using Task = std::function<void()>;

    // A forked child has its own, and so tells by this what it has inherited.
    static CallbackThreads& of_process();
    static bool is_current();

    // Starts the first, on a thread that can report a failure.
    void prepare();
    void post(Task task) noexcept;
    // The same after a quarter of a second, for a task that is about to return.
    void post_later(Task task) noexcept;
    // Waits until no task is due or running, so that none is inside PyTorch when Python ends.
    void drain();

  private:
    using Clock = std::chrono::steady_clock;

    void wake() noexcept;
    void start();
    void serve(bool is_first);

    std::mutex mutex_;
    std::condition_variable posted_, drained_;
    std::deque<Task> due_;
    std::deque<std::pair<Clock::time_point, Task>> later_;
    int threads_ = 0, idle_ = 0, busy_ = 0;
    bool is_starting_ = false;
};

}  // namespace rankwise
