#include "engine/setup/carried_record.h"

#include "checkpoint/manifest.h"
#include "core/json_fields.h"
#include "core/text.h"
#include "engine/setup/stored_weights.h"
#include "models/files/expert_layout.h"

namespace strata::engine {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kFormat = 2;  // 1 has no form of experts, and is still written where that is `separate`

CarriedSource read_record(const fs::path& file) {
  const Json record = Json::read(file);
  const double format = number_at(record, "format", 0);
  const std::optional<models::ExpertFiles> experts =
      format == 1 ? models::ExpertFiles::separate : models::form_named(text_at(record, "experts"));
  const auto text = [&](std::string_view key) {
    const std::string* value = member_at(record, key).string();
    if (value == nullptr || (format != 1 && format != kFormat) || !experts)
      throw InputError("{}: this version of Strata did not write it.", file.string());
    return *value;
  };
  return {
      {.spelling = {text("body"), text("head")}, .experts = experts.value()}, text("origin"), text("digest")};
}

}  // namespace

std::string to_text(const CarriedSource& source) {
  const models::Spelling& spelling = source.carried.spelling;
  const bool is_separate = source.carried.experts == models::ExpertFiles::separate;
  if (source.digest.empty() && spelling == models::Spelling() && is_separate) return "";
  Json record = Json::Object{{"format", is_separate ? 1 : kFormat},
                             {"origin", source.origin},
                             {"digest", source.digest},
                             {"body", spelling.body},
                             {"head", spelling.head}};
  if (!is_separate) record.set("experts", std::string(models::name_of_form(source.carried.experts)));
  return record.dump(2) + '\n';
}

CarriedSource open_saved_carried(const fs::path& checkpoint, const Model& model,
                                 const models::HubSettings& hub, Reporter& reporter) {
  if (checkpoint::read_manifest(real_file_system(), checkpoint).find_file(kCarriedRecordName) == nullptr)
    return {};
  CarriedSource source = read_record(checkpoint / kCarriedRecordName);
  const fs::path copy = fs::canonical(checkpoint).parent_path().parent_path() / kCarriedCopyName;
  if (source.digest.empty() || use_carried_copy(copy, source)) return source;

  std::string problem = "They have changed there.";
  try {
    models::HubSettings trusting = hub;
    trusting.trusts_cache = true;
    source.carried.tensors = open_stored_weights(source.origin, model, trusting, reporter).carried.tensors;
    if (source.carried.digest() == source.digest) return source;
  } catch (const InputError& error) {
    problem = error.what();
  }
  throw InputError(
      "{} does not hold the tensors that are carried without being trained, such as a vision tower's. Their "
      "copy, {}, is {}, and they came from {}. {} Put back either of the two.",
      checkpoint.string(), copy.string(), is_present(copy) ? "not theirs any more" : "missing",
      quote(source.origin), problem);
}

bool use_carried_copy(const fs::path& file, CarriedSource& source) {
  try {
    models::Carried copy = {source.carried.spelling, models::open_carried_tensors(file),
                            source.carried.experts};
    if (copy.digest() != source.digest) return false;
    source.carried = std::move(copy);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace strata::engine
