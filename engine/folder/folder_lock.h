#pragma once

// Keeps a run folder to one job. `flock` is not enough: on Lustre and GPFS it may succeed for every host, and
// it says nothing when the folder is removed and made again. So the holder also writes its name into the
// file.

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <thread>

#include "core/error.h"
#include "core/file.h"

namespace strata::engine {

// A running job has the folder.
struct FolderBusy : InputError {
  using InputError::InputError;
};

// The folder is no longer this job's.
struct FolderLost : Error {
  using Error::Error;
};

// What any rank needs to tell whether the folder is still its job's.
struct FolderClaim {
  std::filesystem::path folder;
  std::string token;

  bool is_held() const;
  void check() const;  // throws a FolderLost unless it is

  // Runs `work`. Work that the loss of the folder catches midway fails in any way, such as on a missing file,
  // so then its error is replaced by that of `check`, which names the cause.
  void blame_if_lost(const std::function<void()>& work) const;
};

class FolderLock {
 public:
  static constexpr const char* kName = ".lock";
  static constexpr const char* kMutexName = ".lock.next";  // exists while a job writes its name

  enum class Outcome : uint8_t {
    acquired,
    busy,
    used_meanwhile,  // by a job that has begun and ended since the constructor
  };

  // Writes nothing. If the last holder ran on another host and has not signed off, this watches it for
  // some seconds.
  explicit FolderLock(const std::filesystem::path& folder);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

  bool is_busy() const { return is_busy_; }

  Outcome acquire();  // the folder exists
  const FolderClaim& claim() const { return claim_; }

 private:
  bool try_flock();
  void beat(const std::stop_token& stop);

  FolderClaim claim_;
  std::filesystem::path path_;
  std::optional<File> file_;
  std::string seen_;  // the file's text at first sight
  bool is_busy_ = false;
  std::jthread heartbeat_;
};

}  // namespace strata::engine
