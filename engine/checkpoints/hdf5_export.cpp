#include <hdf5.h>

#include <cerrno>

#include "core/text.h"
#include "data/hdf5_file.h"
#include "engine/checkpoints/export.h"
#include "engine/checkpoints/saved_model.h"
#include "engine/checkpoints/tools.h"

namespace strata::engine {
namespace {

constexpr int64_t kHdf5Format = 1;

class Hdf5File {
 public:
  using Handle = data::Hdf5Handle;

  explicit Hdf5File(const std::filesystem::path& path)
      : path_(path),
        file_(own(H5Fcreate(path.c_str(), H5F_ACC_EXCL, H5P_DEFAULT, H5P_DEFAULT))),
        links_(own(H5Pcreate(H5P_LINK_CREATE))) {
    check(H5Pset_create_intermediate_group(links_, 1));
  }

  hid_t root() const { return file_; }

  Handle add_group(const char* name) const {
    return own(H5Gcreate2(file_, name, links_, H5P_DEFAULT, H5P_DEFAULT));
  }

  Handle add_dataset(const std::string& name, hid_t type, const std::vector<int64_t>& shape) const {
    const std::vector<hsize_t> sizes(shape.begin(), shape.end());
    const Handle space = own(H5Screate_simple(static_cast<int>(sizes.size()), sizes.data(), nullptr));
    return own(H5Dcreate2(file_, name.c_str(), type, space, links_, H5P_DEFAULT, H5P_DEFAULT));
  }

  // `values` fill the box. With more than two dimensions, that has whole rows.
  void write(hid_t dataset, hid_t type, const checkpoint::Box& box, const void* values) const {
    const Handle whole = own(H5Dget_space(dataset));
    hsize_t start[H5S_MAX_RANK] = {hsize_t(box.rows.first), hsize_t(box.columns.first)}, count[H5S_MAX_RANK];
    const int dimensions = H5Sget_simple_extent_dims(whole, count, nullptr);
    count[0] = box.rows.count;
    if (dimensions == 2) count[1] = box.columns.count;
    const Handle part = own(H5Screate_simple(dimensions, count, nullptr));
    check(H5Sselect_hyperslab(whole, H5S_SELECT_SET, start, nullptr, count, nullptr));
    check(H5Dwrite(dataset, type, part, whole, H5P_DEFAULT, values));
  }

  void set(hid_t object, const std::string& name, int64_t value) const {
    set(object, name, H5T_NATIVE_INT64, &value);
  }

  void set(hid_t object, const std::string& name, const std::string& value) const {
    const Handle type = own(H5Tcopy(H5T_C_S1));
    check(H5Tset_size(type, H5T_VARIABLE));
    check(H5Tset_cset(type, H5T_CSET_UTF8));
    const char* text = value.c_str();
    set(object, name, type, static_cast<const void*>(&text));
  }

  void flush() const { check(H5Fflush(file_, H5F_SCOPE_GLOBAL)); }

 private:
  void set(hid_t object, const std::string& name, hid_t type, const void* value) const {
    const Handle space = own(H5Screate(H5S_SCALAR));
    check(
        H5Awrite(own(H5Acreate2(object, name.c_str(), type, space, H5P_DEFAULT, H5P_DEFAULT)), type, value));
  }

  Handle own(hid_t id) const {
    check(id < 0 ? -1 : 0);
    return Handle(id);
  }

  void check(herr_t status) const {
    const int cause = std::exchange(errno, 0);
    if (status >= 0) return;
    throw Error("{}: cannot write: {}.", path_.string(),
                cause != 0 ? std::generic_category().message(cause) : "HDF5 refuses a name or a value");
  }

  std::filesystem::path path_;
  Handle file_, links_;
};

void write_tensor(const Hdf5File& file, checkpoint::Reader& reader, const checkpoint::SavedTensor& tensor) {
  if (tensor.shape.size() > 2 && tensor.row_length() > models::kMostStreamedElements)
    throw InputError("{} has more than two dimensions, and rows that are too long.", quote(tensor.name));
  const std::vector<int64_t> shape = exported_shape(tensor);
  const Hdf5File::Handle dataset = file.add_dataset(tensor.kind + "/" + tensor.name, H5T_IEEE_F32LE, shape);
  file.set(dataset, "stored_dtype", std::string(name_of(tensor.dtype)));
  int64_t done = 0;
  models::stream_as_stored(
      {.name = tensor.name,
       .shape = {tensor.shape[0], tensor.row_length()},
       .stored_transposed = tensor.exported_transposed},
      [&](const models::Parameter& /*parameter*/, int64_t first, std::span<float> values) {
        reader.read(tensor, first, values);
      },
      [&](std::span<const float> values) {
        for (const auto& box :
             checkpoint::boxes_of({done, std::ssize(values)}, tensor.elements() / shape[0])) {
          file.write(dataset, H5T_NATIVE_FLOAT, box, values.data());
          values = values.subspan(box.elements());
          done += box.elements();
        }
      });
}

}  // namespace

void write_hdf5(checkpoint::Reader& reader, const std::filesystem::path& path) {
  // After a failed write the library cannot close the file, and would crash trying again at exit.
  H5dont_atexit();
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  const Hdf5File file(path);
  const checkpoint::Manifest& manifest = reader.manifest();
  file.set(file.root(), "format", kHdf5Format);
  for (const auto& [name, count] : counts_of(manifest.progress)) file.set(file.root(), name, count);
  const Hdf5File::Handle job = file.add_group("job");
  for (const checkpoint::SavedSetting& setting : manifest.settings) file.set(job, setting.key, setting.value);
  for (const checkpoint::StoredFile* stored : attachments_in(manifest)) {
    const std::string bytes = reader.read(*stored);
    file.write(file.add_dataset("files/" + stored->name, H5T_STD_U8LE, {stored->bytes()}), H5T_NATIVE_UINT8,
               {{0, stored->bytes()}, {0, 1}}, bytes.data());
  }
  for (const checkpoint::SavedTensor& tensor : manifest.tensors) write_tensor(file, reader, tensor);
  file.flush();
}

}  // namespace strata::engine
