#pragma once

// What a process is doing, for another thread to watch. All methods are safe from any thread.

#include <atomic>
#include <chrono>
#include <functional>
#include <list>
#include <mutex>
#include <string>

namespace strata {

// Why a job ends.
struct Failure {
  std::string cause;
  int rank = -1;  // at fault, if one is known
  bool would_repeat = false;
};

class Vitals {
 public:
  // Notes a wait for other ranks while it lives: "rank 3 in an all-reduce".
  class Wait {
   public:
    Wait(Vitals& vitals, std::string what);
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;
    ~Wait();

   private:
    Vitals& vitals_;
    std::list<std::string>::iterator entry_;
  };

  const std::chrono::system_clock::time_point born = std::chrono::system_clock::now();

  // While a watchdog judges the whole job, no wait needs a deadline of its own.
  std::atomic<bool> is_watched = false;

  // While another job, which has a watchdog of its own, holds this one up.
  std::atomic<bool> is_excused = false;

  // While it runs a program that needs no disk. At other times a shared disk may be what holds it up.
  std::atomic<bool> only_computes = false;

  // Counts some work as done. An action's `kind` is a literal, and its unit may be -1.
  void advance() { progress_.fetch_add(1, std::memory_order_relaxed); }
  void advance(std::string_view kind, int unit);
  uint64_t progress() const { return progress_.load(std::memory_order_relaxed); }

  void set_activity(std::string activity);  // "step 7"
  std::string activity() const;

  bool waits_for_others() const;
  std::string describe() const;  // "in step 7, waiting for rank 3 in an all-reduce"

  // `record` gets the first failure from now on.
  void on_failure(std::function<void(const Failure&)> record);
  void fail(const Failure& failure);

 private:
  std::atomic<uint64_t> progress_ = 0;
  mutable std::mutex mutex_;
  std::string activity_ = "start-up";
  std::string_view action_;  // the latest that was issued
  int unit_ = -1;
  std::list<std::string> waits_;  // oldest first
  std::function<void(const Failure&)> record_;
};

}  // namespace strata
