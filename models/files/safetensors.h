#pragma once

// The safetensors format: a 64-bit header length, a JSON header, then the tensors' bytes.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/dtype.h"
#include "core/file.h"

namespace strata::models {

constexpr int64_t kMaxSafetensorsHeaderBytes = int64_t{32} << 20;  // about 250,000 tensors in one file

struct StoredTensor {
  std::string name;
  std::string type;  // as the format spells it: "F32", "BF16", "BOOL", ...
  std::vector<int64_t> shape;
  int64_t offset = 0;  // from the start of the file
  int64_t bytes = 0;
};

// The file's tensors, by offset. Unless they cover its data exactly, it is an InputError.
std::vector<StoredTensor> read_safetensors_header(const File& file);

// Everything before the data of a file that holds `tensors` back to back. Their offsets are not read.
std::string make_safetensors_header(const std::vector<StoredTensor>& tensors);

// Between the format's names and f32, bf16 and f16.
std::optional<DType> float_dtype_of(std::string_view type);
std::string safetensors_type_of(DType dtype);

std::string format_shape(const std::vector<int64_t>& shape);  // "[768, 2304]"

}  // namespace strata::models
