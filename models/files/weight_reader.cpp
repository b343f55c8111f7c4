#include "models/files/weight_reader.h"

#include <fnmatch.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "core/error.h"
#include "core/text.h"
#include "models/files/transpose.h"

namespace strata::models {
namespace {

constexpr int64_t kChunkElements = int64_t{1} << 17;  // small enough to stay in cache between two passes

// Takes away what DistributedDataParallel, torch.compile and PEFT add to a name.
std::string unwrap(std::string name) {
  constexpr std::string_view kCompiled = "_orig_mod.";  // blocks may be compiled one by one
  for (size_t at = 0; (at = name.find(kCompiled, at)) != std::string::npos;) name.erase(at, kCompiled.size());
  for (const std::string_view wrapper : {"module.", "base_model.model.", "module."}) {
    if (name.starts_with(wrapper)) name.erase(0, wrapper.size());
  }
  return name;
}

// Masks and tables that old releases of `transformers` saved. The first dot keeps "c_attn.bias" out.
bool is_buffer(std::string_view name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with("rotary_emb.inv_freq");
}

bool is_carried(const std::string& name, const FileNaming& naming) {
  return std::ranges::any_of(naming.carried, [&](const std::string& pattern) {
    return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
           ::fnmatch((pattern + ".*").c_str(), name.c_str(), 0) == 0;
  });
}

void check_tensor(const File& file, const StoredTensor& tensor, const std::vector<int64_t>& expected) {
  if (!float_dtype_of(tensor.type)) {
    throw InputError("{}: tensor {} has dtype {}. Strata reads F32, F16 and BF16: use unquantized weights.",
                     file.path().string(), quote(tensor.name), quote(tensor.type));
  }
  if (tensor.shape != expected) {
    throw InputError(
        "{}: tensor {} has shape {}, but config.json implies {}. Use the config.json of these weights.",
        file.path().string(), quote(tensor.name), format_shape(tensor.shape), format_shape(expected));
  }
}

// The forms in which files may hold an expert's parameter.
std::vector<ExpertFiles> forms_of(const Parameter& parameter, const FileNaming& naming) {
  const bool is_separate = naming.experts == ExpertFiles::separate || naming.experts == ExpertFiles::mixtral;
  if (is_separate && !parameter.is_adapter) return {naming.experts, ExpertFiles::fused};
  return {naming.experts};
}

}  // namespace

WeightReader::WeightReader(const std::filesystem::path& folder, const std::vector<Parameter>& parameters,
                           const FileNaming& naming, Reporter& reporter)
    : WeightReader(folder, open_weight_files(folder, reporter), parameters, naming) {}

WeightReader::WeightReader(const std::filesystem::path& folder, std::vector<WeightFile> files,
                           const std::vector<Parameter>& parameters, const FileNaming& naming)
    : files_(std::make_shared<const std::vector<WeightFile>>(std::move(files))),
      carried_{.spelling = naming.in_files(), .experts = naming.experts} {
  const ExpertLayout layout(parameters);
  Shapes wanted;
  for (const Parameter& parameter : parameters) {
    for (const ExpertFiles form : forms_of(parameter, naming)) {
      const std::vector<StoredPart> parts = layout.parts_of(parameter, form);
      if (parts.empty()) wanted[parameter.name] = parameter.stored_shape();
      for (const StoredPart& part : parts) wanted[part.tensor] = part.shape;
    }
  }
  if (!naming.tied_copy.empty()) wanted[naming.tied_copy] = wanted.at(naming.tied_source);
  locate_tensors(wanted, naming);
  resolve_tie(naming);
  for (const Parameter& parameter : parameters) choose_parts(parameter, layout, naming);
  check_whole(folder, parameters, layout);
}

// Layers may differ in their form. The export has that of the first.
void WeightReader::choose_parts(const Parameter& parameter, const ExpertLayout& layout,
                                const FileNaming& naming) {
  const Location* earlier = nullptr;
  for (const ExpertFiles form : forms_of(parameter, naming)) {
    std::vector<StoredPart> parts = layout.parts_of(parameter, form);
    const auto present =
        std::ranges::find_if(parts, [&](const StoredPart& part) { return locations_.contains(part.tensor); });
    if (present == parts.end()) continue;
    const Location& location = locations_.at(present->tensor);
    if (earlier != nullptr) {
      throw InputError("{}: tensors {} and {} hold the same expert. Keep one.",
                       location.file->path().string(), quote(earlier->tensor->name),
                       quote(location.tensor->name));
    }
    earlier = &location;
    if (parts_.empty()) carried_.experts = form;
    parts_[parameter.name] = std::move(parts);
  }
}

void WeightReader::check_whole(const std::filesystem::path& folder, const std::vector<Parameter>& parameters,
                               const ExpertLayout& layout) const {
  std::set<std::string> all;
  std::vector<std::string> missing;
  for (const Parameter& parameter : parameters) {
    const auto chosen = parts_.find(parameter.name);
    std::vector<StoredPart> parts =
        chosen != parts_.end() ? chosen->second : layout.parts_of(parameter, carried_.experts);
    if (parts.empty()) parts.push_back({parameter.name});
    for (const StoredPart& part : parts) {
      if (all.insert(part.tensor).second && !locations_.contains(part.tensor)) missing.push_back(part.tensor);
    }
  }
  if (missing.empty()) return;
  const bool only_head = missing == std::vector<std::string>{"lm_head.weight"};
  const ExpertFiles form = parameters.front().is_adapter ? ExpertFiles::fused : carried_.experts;
  throw InputError(
      "{}: the weights lack {} of the model's {} tensors, starting with {}. {}", folder.string(),
      missing.size(), all.size(), quote(name_in_files(carried_.spelling.spell(missing.front()), form)),
      only_head ? "If the head shares the embedding, set tie_word_embeddings to true in config.json."
                : "Use the config.json of these weights, or a whole copy of them.");
}

void WeightReader::locate_tensors(const Shapes& wanted, const FileNaming& naming) {
  for (const WeightFile& weights : *files_) {
    const std::string path = weights.file.path();
    for (const StoredTensor& tensor : weights.tensors) {
      const std::string spelt = unwrap(tensor.name);
      const std::optional<std::string> plain = naming.plain(spelt);
      const std::string name = name_in_memory(plain.value_or(spelt), naming.experts);
      const bool is_outside = naming.is_wrapped() && !plain;
      auto match = wanted.find(name);
      if (match == wanted.end()) match = wanted.find(naming.optional_prefix + name);
      if (is_outside || (match == wanted.end() && is_carried(name, naming))) {
        carried_.tensors.push_back({tensor, {files_, &weights.file}});
        carried_.tensors.back().stored.name = spelt;
        continue;
      }
      if (match == wanted.end() && is_buffer(name)) continue;
      for (const Spelling& spelling : naming.spellings) {
        if (spelt.starts_with(spelling.body)) carried_.spelling = spelling;
      }
      if (match == wanted.end()) {
        throw InputError(
            "{}: tensor {} is not part of the model that config.json describes. Use the config.json of these "
            "weights, which must be those of a causal language model.",
            path, quote(tensor.name));
      }
      check_tensor(weights.file, tensor, match->second);
      const auto [earlier, is_new] = locations_.emplace(match->first, Location{&weights.file, &tensor});
      if (!is_new) {
        throw InputError("{}: tensors {} and {} name the same parameter. Keep one.", path,
                         quote(earlier->second.tensor->name), quote(tensor.name));
      }
    }
  }
}

// Either name may stand for a tied matrix. If both are stored and differ, `transformers` unties them, so
// training them as one would be training another model.
void WeightReader::resolve_tie(const FileNaming& naming) {
  const auto stored_copy = locations_.extract(naming.tied_copy);
  if (stored_copy.empty()) return;
  const Location copy = stored_copy.mapped();
  const auto [source, was_missing] = locations_.emplace(naming.tied_source, copy);
  if (was_missing) return;

  const int64_t elements = copy.tensor->bytes / size_of(copy.dtype());
  std::vector<float> of_copy, of_source;
  for (int64_t first = 0; first < elements; first += kChunkElements) {
    of_copy.resize(std::min(kChunkElements, elements - first));
    of_source.resize(of_copy.size());
    copy.read(first, of_copy);
    source->second.read(first, of_source);
    if (std::memcmp(of_copy.data(), of_source.data(), of_copy.size() * sizeof(float)) != 0) {
      throw InputError(
          "{}: config.json ties {} to {}, but their values differ. Set tie_word_embeddings to false there to "
          "train both.",
          copy.file->path().string(), quote(naming.tied_copy), quote(naming.tied_source));
    }
  }
}

DType WeightReader::stored_dtype() const {
  std::map<DType, int64_t> elements;
  DType commonest = DType::f32;
  for (const auto& [name, location] : locations_) {
    const DType dtype = location.dtype();
    elements[dtype] += location.tensor->bytes / size_of(dtype);
    if (elements[dtype] > elements[commonest]) commonest = dtype;
  }
  return commonest;
}

void WeightReader::read(const Parameter& parameter, int64_t first, std::span<float> values) const {
  STRATA_CHECK(first >= 0 && first + std::ssize(values) <= parameter.elements());
  if (const auto parts = parts_.find(parameter.name); parts != parts_.end()) {
    const int64_t length = parameter.row_length();
    for (const StoredPart& part : parts->second) {
      const Range run =
          overlap({first, std::ssize(values)}, {part.rows.first * length, part.rows.count * length});
      if (!run.empty())
        read_part(part, length, run.first - part.rows.first * length,
                  values.subspan(run.first - first, run.count));
    }
    return;
  }
  const Location& location = locations_.at(parameter.name);
  if (!parameter.stored_transposed) return location.read(first, values);

  // The wanted rows are a band of the file's columns. Take it a block of the file's rows at a time.
  const int64_t rows = parameter.shape[0], columns = parameter.shape[1];
  STRATA_CHECK(first % columns == 0 && std::ssize(values) % columns == 0);
  const int64_t band_start = first / columns, band = std::ssize(values) / columns;
  constexpr int64_t kBlockRows = 32;
  std::vector<float> block(kBlockRows * band);
  for (int64_t top = 0; top < columns; top += kBlockRows) {
    const int64_t count = std::min(kBlockRows, columns - top);
    if (band == rows) {
      location.read(top * rows, std::span(block).first(count * band));
    } else {
      for (int64_t row = 0; row < count; ++row) {
        location.read((top + row) * rows + band_start, std::span(block).subspan(row * band, band));
      }
    }
    transpose(block.data(), band, count, band, values.data() + top, columns);
  }
}

void WeightReader::read_part(const StoredPart& part, int64_t row_length, int64_t first,
                             std::span<float> values) const {
  const Location& location = locations_.at(part.tensor);
  if (part.block.empty()) return location.read(part.first + first, values);
  const Range wanted = {first, std::ssize(values)};
  // A sample, such as that for a checkpoint's identity, is not worth a whole block.
  constexpr int64_t kElementsPerSeek = 4096;
  if (wanted.count * kElementsPerSeek <= part.block.count) {
    return part.for_each_element(wanted, row_length, [&](int64_t own, int64_t stored) {
      location.read(stored, values.subspan(own - first, 1));
    });
  }
  const std::scoped_lock lock(block_->mutex);
  if (block_->tensor != location.tensor || block_->elements != part.block) {
    block_->tensor = nullptr;  // in case the read fails
    block_->values.resize(part.block.count);
    location.read(part.block.first, block_->values);
    block_->tensor = location.tensor;
    block_->elements = part.block;
  }
  const float* block = block_->values.data();
  part.for_each_element(wanted, row_length, [&](int64_t own, int64_t stored) {
    values[own - first] = block[stored - part.block.first];
  });
}

DType WeightReader::Location::dtype() const {
  return *float_dtype_of(tensor->type);
}

void WeightReader::Location::read(int64_t first, std::span<float> values) const {
  const DType stored = dtype();
  const int64_t width = size_of(stored), start = tensor->offset + first * width, total = std::ssize(values);
  if (stored == DType::f32) return file->read_at(start, values.data(), total * width);
  std::vector<uint16_t> halves(std::min(kChunkElements, total));
  for (int64_t done = 0; done < total; done += kChunkElements) {
    const int64_t count = std::min(kChunkElements, total - done);
    file->read_at(start + done * width, halves.data(), count * width);
    decode_floats(halves.data(), stored, count, values.data() + done);
  }
}

}  // namespace strata::models
