#include "data/chat/training_marks.h"

#include <algorithm>
#include <array>
#include <span>

#include "data/text.h"

namespace strata::data {
namespace {

// True means to train.
constexpr std::string_view kMarksFor[] = {
    "weight",      "lossweight",    "sampleweight",      "lossscale",
    "lossmask",    "steplossmask",  "trainmask",         "train",
    "training",    "trainable",     "trained",           "istrainable",
    "shouldtrain", "dotrain",       "trainon",           "loss",
    "computeloss", "useloss",       "hasloss",           "learn",
    "supervise",   "supervised",    "istarget",          "usefortraining",
    "istrain",     "trainonturn",   "calculateloss",     "calcloss",
    "applyloss",   "includeinloss", "includeintraining", "useintraining"};

// True means not to.
constexpr std::string_view kMarksAgainst[] = {
    "masked",       "ismasked",     "ignore",          "skip",
    "exclude",      "notrain",      "noloss",          "donottrain",
    "skiploss",     "ignoreloss",   "maskloss",        "excluded",
    "ignored",      "ignoreinloss", "excludefromloss", "excludefromtraining",
    "skiptraining", "maskout"};

// These choose single tokens, characters or turns.
constexpr std::string_view kChoosers[] = {
    "mask",           "masks",           "completionmask", "assistantmask", "assistantmasks", "responsemask",
    "labelmask",      "lossmasks",       "lossweights",    "targetids",     "traindetail",    "traindetails",
    "trainingdetail", "trainingdetails", "trainonturns",   "rolestotrain",  "actionmask"};

// Trainers have more names for a mark than any list has. What such a one means cannot be told.
bool may_be_mark(std::string_view plain) {
  return std::ranges::any_of(std::array{"loss", "train", "mask"}, [&](std::string_view word) {
    return plain.starts_with(word) || plain.ends_with(word) || plain.ends_with(std::string(word) + "ing") ||
           plain.ends_with(std::string(word) + "ed");
  });
}

bool is_listed(std::string_view plain, std::span<const std::string_view> names) {
  return std::ranges::find(names, plain) != names.end();
}

}  // namespace

bool is_known_mark(std::string_view plain) {
  return is_listed(plain, kMarksFor) || is_listed(plain, kMarksAgainst) || is_listed(plain, kChoosers);
}

bool is_training_mark(std::string_view plain) {
  return is_known_mark(plain) || may_be_mark(plain);
}

bool is_weight_or_mask(std::string_view plain) {
  return plain.ends_with("weight") || plain.ends_with("scale") || plain.ends_with("mask") ||
         is_listed(plain, kChoosers);
}

std::optional<bool> as_flag(const Json& value) {
  if (value.array() != nullptr || value.object() != nullptr) return std::nullopt;
  const std::string text = value.string() != nullptr ? *value.string() : value.dump();
  if (text == "0" || text == "0.0" || plain_name(text) == "false" || plain_name(text) == "no") return false;
  if (text == "1" || text == "1.0" || plain_name(text) == "true" || plain_name(text) == "yes") return true;
  return std::nullopt;
}

bool is_truth_value(const Json& value) {
  const std::string plain =
      value.array() == nullptr && value.object() == nullptr ? plain_name(value.dump()) : "";
  return plain == "true" || plain == "false";
}

TrainingMark read_mark(std::string_view name, const Json& value) {
  const std::string plain = plain_name(name);
  if (!is_training_mark(plain) || value.is_null() || (value.string() != nullptr && value.string()->empty()) ||
      (value.array() != nullptr && value.array()->empty()))
    return TrainingMark::none;
  const std::optional<bool> flag = as_flag(value);
  if (!is_known_mark(plain)) return is_truth_value(value) ? TrainingMark::unclear : TrainingMark::none;
  if (!flag || is_listed(plain, kChoosers)) return TrainingMark::unclear;
  return *flag == is_listed(plain, kMarksFor) ? TrainingMark::trained : TrainingMark::not_trained;
}

}  // namespace strata::data
