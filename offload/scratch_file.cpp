#include "offload/scratch_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>

#include "core/error.h"
#include "core/file.h"

namespace strata::offload {
namespace {

namespace fs = std::filesystem;

// For file systems without O_TMPFILE, such as NFS. The name goes before the file has any size.
int open_and_unlink(const fs::path& folder, SystemCalls& calls) {
  const fs::path path = folder / (".strata-scratch-" + random_name());
  const int descriptor = calls.open(path, O_RDWR | O_CREAT | O_EXCL);
  if (descriptor < 0 || ::unlink(path.c_str()) == 0) return descriptor;
  const int error = errno;
  ::close(descriptor);
  return -error;
}

}  // namespace

ScratchFile::ScratchFile(fs::path folder, SystemCalls& calls) : folder_(std::move(folder)), calls_(calls) {
  std::error_code error;
  fs::create_directories(folder_, error);
  if (!error) {
    descriptor_ = calls_.open(folder_, O_RDWR | O_TMPFILE | O_EXCL);
    if (descriptor_ == -EOPNOTSUPP || descriptor_ == -EISDIR) descriptor_ = open_and_unlink(folder_, calls_);
    if (descriptor_ < 0) error.assign(-descriptor_, std::generic_category());
  }
  if (error) {
    throw InputError(
        "Cannot make a scratch file in {}: {}. Set offload.nvme_paths to folders that you can write to.",
        folder_.string(), error.message());
  }
}

ScratchFile::~ScratchFile() {
  ::close(descriptor_);
}

int ScratchFile::allocate(int64_t bytes) {
  const int result = calls_.allocate(descriptor_, bytes);
  if (result != -EOPNOTSUPP && result != -ENOSYS) return -result;
  return ::ftruncate(descriptor_, bytes) == 0 ? 0 : errno;
}

void ScratchFile::set_direct(bool is_direct) {
  if (calls_.set_direct(descriptor_, is_direct) == 0) is_direct_ = is_direct;
}

bool ScratchFile::is_in_memory() const {
  struct statfs status = {};
  return ::fstatfs(descriptor_, &status) == 0 &&
         (status.f_type == TMPFS_MAGIC || status.f_type == RAMFS_MAGIC);
}

}  // namespace strata::offload
