#pragma once

#include <cstdint>
#include <string_view>

namespace strata {

// How library code speaks to the user; it never prints. The base class says nothing.
class Reporter {
 public:
  virtual ~Reporter() = default;

  // A line of the start-up summary, such as ("model", "gpt2, 124M parameters").
  virtual void fact(std::string_view /*topic*/, std::string_view /*text*/) {}

  // Something the user may not expect, but that does not stop the job.
  virtual void notice(std::string_view /*text*/) {}

  // A notice that this process is held up by another, which matters only while it lasts.
  virtual void waiting(std::string_view text) { notice(text); }

  // The error that ends the job. The library calls this only where it must end all ranks and cannot throw.
  virtual void failure(std::string_view /*text*/) {}

  // A long task such as a download, in bytes. The last call has done_bytes == total_bytes.
  virtual void progress(std::string_view /*task*/, int64_t /*done_bytes*/, int64_t /*total_bytes*/) {}
};

}  // namespace strata
