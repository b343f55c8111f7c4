#include "data/hdf5_file.h"

#include <hdf5.h>

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace strata::data {
namespace {

static_assert(std::is_same_v<hid_t, int64_t>);

// The library keeps this for each thread.
void silence() {
  H5dont_atexit();  // which would retry a failed write, and crash
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
}

std::string deepest_cause() {
  std::string cause;
  const auto keep = [](unsigned /*depth*/, const H5E_error2_t* error, void* text) {
    if (error->desc != nullptr) *static_cast<std::string*>(text) = error->desc;
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_DOWNWARD, keep, &cause);
  constexpr std::string_view kSystem = "error message = '";
  if (const size_t found = cause.find(kSystem); found != std::string::npos) {
    cause.erase(0, found + kSystem.size());
    cause.resize(std::min(cause.size(), cause.find('\'')));
  }
  return cause;
}

}  // namespace

Hdf5Handle::~Hdf5Handle() {
  H5Idec_ref(id_);
}

Hdf5File::Hdf5File(std::filesystem::path path, Mode mode) : path_(std::move(path)), mode_(mode) {
  silence();
  const Hdf5Handle access(check(H5Pcreate(H5P_FILE_ACCESS)));
  H5Pset_file_locking(access, false, true);  // cluster file systems often have no locks
  H5Pset_cache(access, 0, 521, size_t{32} << 20, 1);
  if (mode == Mode::create) H5Pset_libver_bounds(access, H5F_LIBVER_V110, H5F_LIBVER_V110);  // with checksums
  file_ = check(mode == Mode::read ? H5Fopen(path_.c_str(), H5F_ACC_RDONLY, access)
                                   : H5Fcreate(path_.c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, access));
}

Hdf5File::~Hdf5File() {
  silence();
  for (const auto& array : arrays_) H5Dclose(array.second);
  if (file_ >= 0) H5Fclose(file_);
}

int64_t Hdf5File::check(int64_t result) const {
  if (result >= 0) return result;
  if (mode_ == Mode::create) throw Error("{}: cannot write: {}.", path_.string(), deepest_cause());
  const std::string cause = deepest_cause();
  const bool is_foreign =
      cause.find("plugin") != std::string::npos || cause.find("bad version") != std::string::npos;
  throw InputError("{}: cannot be read as HDF5: {}.{}", path_.string(), cause,
                   is_foreign ? " Write it with gzip or no compression, and without libver='latest'." : "");
}

std::optional<std::vector<int64_t>> Hdf5File::shape(const std::string& name) {
  silence();
  if (!arrays_.contains(name)) {
    if (check(H5Lexists(file_, name.c_str(), H5P_DEFAULT)) == 0) return std::nullopt;
    arrays_.emplace(name, check(H5Dopen2(file_, name.c_str(), H5P_DEFAULT)));
  }
  const Hdf5Handle type(check(H5Dget_type(arrays_[name]))), space(check(H5Dget_space(arrays_[name])));
  if (H5Tget_class(type) != H5T_INTEGER && H5Tget_class(type) != H5T_ENUM)  // h5py's booleans are the latter
    throw InputError(
        "{}: \"{}\" must be an array of integers. Join rows of several lengths, and give \"offsets\".",
        path_.string(), name);
  std::vector<hsize_t> sizes(check(H5Sget_simple_extent_ndims(space)));
  check(H5Sget_simple_extent_dims(space, sizes.data(), nullptr));
  if (sizes.empty() || *std::ranges::max_element(sizes) > hsize_t{1} << 50)
    throw InputError("{}: \"{}\" has a shape that no dataset has.", path_.string(), name);
  return std::vector<int64_t>(sizes.begin(), sizes.end());
}

std::optional<int64_t> Hdf5File::number(const std::string& attribute) const {
  if (check(H5Aexists(file_, attribute.c_str())) == 0) return std::nullopt;
  const Hdf5Handle item(check(H5Aopen(file_, attribute.c_str(), H5P_DEFAULT))),
      space(check(H5Aget_space(item)));
  int64_t value = 0;
  if (H5Sget_simple_extent_npoints(space) != 1) return std::nullopt;
  check(H5Aread(item, H5T_NATIVE_INT64, &value));
  return value;
}

std::optional<std::string> Hdf5File::text(const std::string& attribute) const {
  if (check(H5Aexists(file_, attribute.c_str())) == 0) return std::nullopt;
  const Hdf5Handle item(check(H5Aopen(file_, attribute.c_str(), H5P_DEFAULT))),
      type(check(H5Aget_type(item))), space(check(H5Aget_space(item)));
  if (H5Tget_class(type) != H5T_STRING || H5Sget_simple_extent_npoints(space) != 1) return std::nullopt;
  if (H5Tis_variable_str(type) > 0) {
    char* letters = nullptr;
    check(H5Aread(item, type, &letters));
    std::string value = letters != nullptr ? letters : "";
    H5free_memory(letters);
    return value;
  }
  std::string value(H5Tget_size(type), '\0');
  check(H5Aread(item, type, value.data()));
  return value.substr(0, value.find('\0'));
}

std::vector<int64_t> Hdf5File::read(const std::string& name, int64_t first, int64_t count) {
  const std::vector<int64_t> whole = shape(name).value();
  std::vector<hsize_t> start(whole.size()), sizes(whole.begin(), whole.end());
  start[0] = first;
  sizes[0] = count;
  const Hdf5Handle stored(check(H5Dget_space(arrays_[name]))),
      memory(check(H5Screate_simple(static_cast<int>(sizes.size()), sizes.data(), nullptr)));
  std::vector<int64_t> values(check(H5Sget_simple_extent_npoints(memory)));
  check(H5Sselect_hyperslab(stored, H5S_SELECT_SET, start.data(), nullptr, sizes.data(), nullptr));
  check(H5Dread(arrays_[name], H5T_NATIVE_INT64, memory, stored, H5P_DEFAULT, values.data()));
  return values;
}

void Hdf5File::set(const std::string& attribute, int64_t value) {
  const Hdf5Handle space(check(H5Screate(H5S_SCALAR)));
  const Hdf5Handle item(
      check(H5Acreate2(file_, attribute.c_str(), H5T_STD_I64LE, space, H5P_DEFAULT, H5P_DEFAULT)));
  check(H5Awrite(item, H5T_NATIVE_INT64, &value));
}

void Hdf5File::set(const std::string& attribute, const std::string& value) {
  const Hdf5Handle space(check(H5Screate(H5S_SCALAR))), type(check(H5Tcopy(H5T_C_S1)));
  check(H5Tset_size(type, H5T_VARIABLE));  // a fixed size ends at 64 KiB
  const Hdf5Handle item(check(H5Acreate2(file_, attribute.c_str(), type, space, H5P_DEFAULT, H5P_DEFAULT)));
  const char* letters = value.c_str();
  check(H5Awrite(item, type, static_cast<const void*>(&letters)));
}

void Hdf5File::create(const std::string& name, int64_t length, int bytes) {
  const hsize_t size = length, chunk = std::min<hsize_t>(size, 1 << 16);
  const Hdf5Handle space(check(H5Screate_simple(1, &size, nullptr))),
      layout(check(H5Pcreate(H5P_DATASET_CREATE)));
  check(H5Pset_chunk(layout, 1, &chunk));
  check(H5Pset_shuffle(layout));
  check(H5Pset_deflate(layout, 1));
  check(H5Pset_fletcher32(layout));
  check(H5Pset_obj_track_times(layout, false));
  const hid_t type = bytes == 1 ? H5T_STD_I8LE : bytes == 4 ? H5T_STD_I32LE : H5T_STD_I64LE;
  arrays_.emplace(name,
                  check(H5Dcreate2(file_, name.c_str(), type, space, H5P_DEFAULT, layout, H5P_DEFAULT)));
}

void Hdf5File::write(const std::string& name, int64_t first, std::span<const int64_t> values) {
  const hsize_t start = first, size = values.size();
  const Hdf5Handle stored(check(H5Dget_space(arrays_.at(name)))),
      memory(check(H5Screate_simple(1, &size, nullptr)));
  check(H5Sselect_hyperslab(stored, H5S_SELECT_SET, &start, nullptr, &size, nullptr));
  check(H5Dwrite(arrays_.at(name), H5T_NATIVE_INT64, memory, stored, H5P_DEFAULT, values.data()));
}

void Hdf5File::close() {
  while (!arrays_.empty()) check(H5Dclose(arrays_.extract(arrays_.begin()).mapped()));
  check(H5Fclose(std::exchange(file_, -1)));
}

}  // namespace strata::data
