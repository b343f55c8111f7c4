#include "launcher/import_deepspeed.h"

#include <fnmatch.h>

#include <algorithm>
#include <map>

#include "core/error.h"
#include "core/file.h"
#include "core/text.h"
#include "job/key_types.h"
#include "job/yaml.h"
#include "launcher/terminal_text.h"

namespace strata::launcher {
namespace {

// Keys that tune what a compiled plan decides by itself, or that only concern DeepSpeed's own output.
constexpr const char* kUnneeded[] = {"aio.*",
                                     "b*16.*_overflow",
                                     "b*16.immediate_grad_update",
                                     "*16.*scale*",
                                     "fp16.auto_cast",
                                     "fp16.*hysteresis",
                                     "csv_monitor.*",
                                     "tensorboard.*",
                                     "steps_per_print",
                                     "wall_clock_breakdown",
                                     "zero_allow_untested_optimizer",
                                     "zero_force_ds_cpu_optimizer",
                                     "scheduler.params.last_batch_iteration",
                                     "zero_optimization.*_bucket_size",
                                     "zero_optimization.allgather_partitions",
                                     "zero_optimization.contiguous_gradients",
                                     "zero_optimization.overlap_comm",
                                     "zero_optimization.reduce_scatter",
                                     "zero_optimization.round_robin_gradients",
                                     "zero_optimization.stage3_*",
                                     "zero_optimization.sub_group_size",
                                     "zero_optimization.offload_*.buffer_*",
                                     "zero_optimization.offload_*.fast_init",
                                     "zero_optimization.offload_*.max_in_cpu",
                                     "zero_optimization.offload_*.nvme_path",
                                     "zero_optimization.offload_*.pin_memory",
                                     "zero_optimization.offload_*.pipeline*"};

// The objects that hold what is carried over. Any other value in their place would be lost.
constexpr std::string_view kSections[] = {"activation_checkpointing",
                                          "bf16",
                                          "bfloat16",
                                          "fp16",
                                          "optimizer",
                                          "optimizer.params",
                                          "scheduler",
                                          "scheduler.params",
                                          "tensor_parallel",
                                          "zero_optimization",
                                          "zero_optimization.offload_optimizer",
                                          "zero_optimization.offload_param"};

// DeepSpeed's parser allows comments, and a comma after the last member. Both become spaces, so lines keep
// their numbers.
std::string to_strict_json(std::string text) {
  size_t comma = std::string::npos;
  for (size_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = std::string_view(text).substr(at);
    if (rest.starts_with('#') || rest.starts_with("//") || rest.starts_with("/*")) {
      const size_t end = rest.starts_with("/*") ? std::min(rest.find("*/"), rest.size() - 2) + 2
                                                : std::min(rest.find_first_of("\r\n"), rest.size());
      std::replace_if(
          &text[at], &text[at] + end, [](char letter) { return letter != '\n'; }, ' ');
    }
    if (std::string_view(" \t\r\n").find(text[at]) != std::string_view::npos) continue;
    if ((text[at] == '}' || text[at] == ']') && comma != std::string::npos) text[comma] = ' ';
    comma = text[at] == ',' ? at : std::string::npos;
    if (text[at] != '"') continue;
    for (++at; at < text.size() && text[at] != '"'; ++at) at += text[at] == '\\' ? 1 : 0;
  }
  return text;
}

class Importer {
 public:
  Importer(const Json& config, std::string source) : source_(std::move(source)) {
    flatten(config, "");
    read_batch();
    read_precision();
    read_optimizer();
    read_scheduler();
    read_zero();
    read_transport();
  }

  std::string yaml() const {
    std::string text = fmt::format("# Imported from {}\n", neutralize_line(source_));
    std::string_view section;
    for (const job::JobKey& key : job::job_keys()) {
      const auto chosen = chosen_.find(std::string(key.name));
      if (chosen == chosen_.end()) continue;
      const std::string value = to_flow_yaml(chosen->second);
      // Dotted, so that the user can add a section `data` with the rest.
      if (key.section() == "data") {
        text += fmt::format("{}: {}\n", key.name, value);
        continue;
      }
      if (key.section() != section) text += fmt::format("{}:\n", section = key.section());
      text += fmt::format("{}{}: {}\n", section.empty() ? "" : "  ", key.leaf(), value);
    }
    std::vector<std::string> missing = {"output, model.from and data.train"}, unneeded, lost;
    if (!job_.train.steps) missing.emplace_back("one of train.steps, train.epochs and train.tokens");
    missing.insert(missing.end(), missing_.begin(), missing_.end());
    for (const auto& [name, value] : unread_) {
      const bool is_unneeded = std::ranges::any_of(kUnneeded, [&, &key = name](const char* pattern) {
        return ::fnmatch(pattern, key.c_str(), 0) == 0;
      });
      (is_unneeded ? unneeded : lost)
          .push_back(is_unneeded ? name : fmt::format("{}: {}{}", name, value.dump(), spelling_hint(name)));
    }
    return text + list("Still to set", missing) + list("Done differently", differences_) +
           list("No equivalent", lost) + list("Not needed", unneeded);
  }

 private:
  static std::string list(std::string_view title, const std::vector<std::string>& lines) {
    std::string text = lines.empty() ? "" : fmt::format("\n# {}:\n", title);
    for (const std::string& line : lines) text += fmt::format("#   {}\n", neutralize_line(line));
    return text;
  }

  // DeepSpeed ignores a section that is misspelt, so its user may never have known.
  static std::string spelling_hint(const std::string& name) {
    const std::string section = name.substr(0, name.find('.'));
    const std::string near = nearest_word(to_lower(section), {"optimizer", "scheduler", "zero_optimization"});
    return near.empty() || near == section ? "" : fmt::format(" (did you mean {}?)", near);
  }

  void flatten(const Json& object, const std::string& prefix) {
    for (const auto& [leaf, value] : *object.object()) {
      const std::string name = prefix + leaf;
      if (value.is_null()) continue;
      if (value.object() != nullptr) {
        flatten(value, name + ".");
      } else if (name == "zero_optimization" && value.boolean() != nullptr) {  // its oldest form
        unread_[name + ".stage"] = *value.boolean() ? 1 : 0;
      } else if (std::ranges::count(kSections, name) > 0) {
        throw InputError("{}: {} is {}, but it takes an object.", source_, name,
                         describe(job::from_json(value)));
      } else {
        unread_[name] = value;
      }
    }
  }

  // As `carry`, for a number that DeepSpeed spells `off` where it does not apply.
  void carry_unless(std::string_view off, const std::string& name, const std::string& key) {
    if (const auto found = unread_.find(name); found != unread_.end() && found->second.dump() == off)
      unread_.erase(found);
    carry(name, key);
  }

  // Each key is taken once, and what is left has no equivalent.
  job::Setting take(const std::string& name, const Json& fallback = {}) {
    const auto found = unread_.extract(name);
    return job::from_json(found.empty() ? fallback : found.mapped());
  }

  [[noreturn]] void refuse(const std::string& name, const job::Setting& value,
                           std::string_view accepts) const {
    throw InputError("{}: {} is {}, but it takes \"auto\", or {}.", source_, name, describe(value), accepts);
  }

  // Nothing for "auto".
  template <typename T>
  std::optional<T> take_as(const std::string& name, const job::key_types::Format<T>& format,
                           const Json& fallback = {}) {
    const job::Setting value = take(name, fallback);
    if (value.is_auto() || value.kind == job::Setting::Kind::null) return std::nullopt;
    if (std::optional<T> parsed = format.parse(value, {})) return parsed;
    refuse(name, value, format.accepts);
  }

  std::optional<bool> take_flag(const std::string& name, bool fallback = false) {
    return take_as(name, job::key_types::flag(), fallback);
  }

  void set(const std::string& key, const Json& value) {
    set(key, value.string() != nullptr ? job::Setting::bare(*value.string()) : job::from_json(value), key);
  }

  void set(const std::string& key, const job::Setting& value, const std::string& name) {
    const job::JobKey& job_key = *job::find_job_key(key);
    if (!job_key.type.read(value, {}, job_)) refuse(name, value, job_key.type.accepts);
    chosen_[key] = job_key.type.write(job_);
  }

  // `fallback` is DeepSpeed's default. "auto" stands for a value of the training script's.
  void carry(const std::string& name, const std::string& key, const Json& fallback = {}) {
    const job::Setting value = take(name, fallback);
    if (value.kind == job::Setting::Kind::null) return;
    if (!value.is_auto()) return set(key, value, name);
    if (!chosen_.emplace(key, job::Setting::bare("auto")).second) return;
    if (key == "train.micro_batch" || key == "train.steps") return;  // the plan's affair; listed anyway
    const job::Setting usual = job::find_job_key(key)->default_value();
    missing_.push_back(fmt::format(
        "{}, which was \"auto\": as in your training arguments. Strata's auto {}", key,
        usual.is_auto() || usual.is_empty() ? "makes its own choice" : "is " + to_flow_yaml(usual)));
  }

  void read_batch() {
    const bool has_total = unread_.contains("train_batch_size");
    carry("seed", "seed");
    carry("train_batch_size", "train.global_batch");
    // DeepSpeed's batches count rows and Strata's count sequences, so a sequence must hold one row.
    set("data.packing", false);
    differences_.emplace_back(
        "data.packing is false, so that a batch counts rows. If your script joined rows into blocks of one "
        "length, set it to true, and data.sequence_length to that length. A text beyond that key counts once "
        "for "
        "each sequence that it fills, where your script may have cut it");
    carry("train_micro_batch_size_per_gpu", "train.micro_batch");
    const std::optional<int64_t> accumulation =
        take_as("gradient_accumulation_steps", job::key_types::whole(1, 1 << 24), 1);
    const std::optional<int64_t> micro = job_.train.micro_batch;
    if (has_total && !chosen_.at("train.global_batch").is_auto()) {
      if (micro > job_.train.global_batch)
        throw InputError("{}: train_micro_batch_size_per_gpu is {}, more than the train_batch_size of {}.",
                         source_, *micro, *job_.train.global_batch);
    } else if (micro && accumulation) {
      if (has_total) missing_.pop_back();
      missing_.push_back(fmt::format("train.global_batch: {} times the number of data-parallel GPUs",
                                     *micro * *accumulation));
    } else if (!has_total) {
      missing_.emplace_back(
          "train.global_batch: the micro-batch times the accumulation steps times the data-parallel GPUs");
    }
    carry_unless("0", "tensor_parallel.autotp_size", "parallel.tensor");
  }

  void read_precision() {
    const bool autocasts = unread_.contains("torch_autocast.enabled") || unread_.contains("amp.enabled");
    const char* bf16_key = unread_.contains("bfloat16.enabled") ? "bfloat16.enabled" : "bf16.enabled";
    const std::optional<bool> bf16 = take_flag(bf16_key), fp16 = take_flag("fp16.enabled");
    if (bf16 == true && fp16 == true)
      throw InputError("{}: bf16 and fp16 are both enabled. Keep one.", source_);
    if (fp16 == true) differences_.emplace_back("fp16 becomes bf16, which needs no loss scaling");
    if (bf16 != false && take_flag("bf16.bf16_optimizer_states") == true) {
      take("bf16.bf16_master_weights_and_grads");  // which DeepSpeed requires beside it
      set("optimizer.state", "bf16");
      differences_.emplace_back(
          "bf16 optimizer state is rounded at random, and gradients are summed in fp32");
    }
    if (bf16 == true || fp16 == true) return set("train.precision", "bf16");
    if (bf16 && fp16 && !autocasts) return set("train.precision", "fp32");
    chosen_["train.precision"] = job::Setting::bare("auto");
  }

  void read_optimizer() {
    if (!unread_.contains("gradient_clipping"))
      differences_.emplace_back(
          "with no gradient_clipping, DeepSpeed 0.20 clips at 1, as here; for older versions, which did not, "
          "set optimizer.clip_norm: 0");
    carry("gradient_clipping", "optimizer.clip_norm", 1.0);
    const auto type = unread_.find("optimizer.type");
    const std::string name = type == unread_.end() ? "" : to_lower(job::from_json(type->second).text);
    if (name != "adam" && name != "adamw") {
      missing_.push_back(
          fmt::format("optimizer.lr, betas, eps and weight_decay: {}",
                      name.empty() ? "the file has no optimizer" : "Strata's only optimizer is AdamW"));
      return;
    }
    unread_.erase(type);
    carry("optimizer.params.lr", "optimizer.lr", 1e-3);
    carry("optimizer.params.betas", "optimizer.betas", Json::Array{0.9, 0.999});
    carry("optimizer.params.eps", "optimizer.eps", 1e-8);
    const bool is_torch = take_flag("optimizer.params.torch_adam") == true;
    const bool is_decoupled = take_flag("optimizer.params.adam_w_mode", true) != false || name == "adamw";
    carry("optimizer.params.weight_decay", "optimizer.weight_decay", is_torch && is_decoupled ? 0.01 : 0.0);
    if (job_.optimizer.weight_decay == 0) return;
    differences_.emplace_back("weight decay spares biases and norms");
    if (!is_decoupled)
      differences_.emplace_back("weight decay is AdamW's, where adam_w_mode: false adds it to the gradient");
  }

  bool has_rate() const { return chosen_.contains("optimizer.lr") && !chosen_.at("optimizer.lr").is_auto(); }

  void read_scheduler() {
    const std::map<std::string, std::string> schedules = {
        {"warmuplr", "constant"}, {"warmupdecaylr", "linear"}, {"warmupcosinelr", "cosine"}};
    const auto type = unread_.find("scheduler.type");
    const auto known =
        type == unread_.end() ? schedules.end() : schedules.find(to_lower(job::from_json(type->second).text));
    if (known == schedules.end()) {
      missing_.push_back(fmt::format(
          "optimizer.schedule and warmup_steps: {}. Strata's default is cosine",
          type == unread_.end() ? "the file has no scheduler" : "the scheduler has no equivalent"));
      return;
    }
    unread_.erase(type);
    const std::string& schedule = known->second;
    const auto number = [&](const char* name, double fallback) {
      return take_as(fmt::format("scheduler.params.{}", name), job::key_types::non_negative(), fallback)
          .value_or(fallback);
    };
    set("optimizer.schedule", schedule);
    carry("scheduler.params.warmup_num_steps", "optimizer.warmup_steps", 1000);
    if (schedule != "constant") carry("scheduler.params.total_num_steps", "train.steps");
    const bool states_rate = has_rate();
    const double stated_rate = job_.optimizer.lr.value_or(0);
    if (schedule != "cosine")
      carry("scheduler.params.warmup_max_lr", "optimizer.lr", schedule == "linear" ? Json(1e-3) : Json());
    if (states_rate && stated_rate != job_.optimizer.lr)
      differences_.push_back(fmt::format(
          "optimizer.lr is the scheduler's warmup_max_lr, which in DeepSpeed too replaces the optimizer's {}",
          stated_rate));

    const double start = number(schedule == "cosine" ? "warmup_min_ratio" : "warmup_min_lr", 0);
    if (schedule == "linear" && start > 0) set("optimizer.min_lr", start);
    if (schedule == "cosine") {
      const double ratio = number("cos_min_ratio", 1e-4);
      if (has_rate()) {
        set("optimizer.min_lr",
            job::parse_real(fmt::format("{:.12g}", ratio * *job_.optimizer.lr)).value_or(0));
      } else if (ratio > 0) {
        missing_.push_back(fmt::format("optimizer.min_lr: {} times optimizer.lr", ratio));
      }
    }
    if (start > 0) differences_.emplace_back("warm-up starts from 0");
    if (to_lower(take("scheduler.params.warmup_type").text) != "linear")
      differences_.emplace_back(
          "warm-up is linear, where DeepSpeed's is logarithmic unless warmup_type is linear");
  }

  void read_zero() {
    carry("zero_optimization.stage", "parallel.zero", 0);
    carry_unless("-1", "zero_optimization.mics_shard_size", "parallel.shard_group");

    const auto tiers = job::key_types::choice<std::string>({{"none", ""}, {"cpu", "host"}, {"nvme", "nvme"}});
    job::Setting paths = {.kind = job::Setting::Kind::list};
    for (const auto& [section, old_flag, key] :
         {std::tuple("offload_optimizer", "cpu_offload", "offload.optimizer"),
          std::tuple("offload_param", "cpu_offload_param", "offload.parameters")}) {
      const std::string prefix = fmt::format("zero_optimization.{}.", section);
      const bool is_on = take_flag(fmt::format("zero_optimization.{}", old_flag)) == true;
      const std::string tier = take_as(prefix + "device", tiers).value_or(is_on ? "host" : "");
      if (!tier.empty()) set(key, tier);
      if (tier != "nvme") continue;
      const job::Setting path = take(prefix + "nvme_path");
      if (path.text.empty() || path.is_auto()) {
        missing_.push_back(fmt::format("offload.nvme_paths: the file has no {}nvme_path", prefix));
      } else if (paths.items.empty() || paths.items.front().text != path.text) {
        paths.items.push_back(path);
      }
    }
    if (!paths.items.empty()) chosen_["offload.nvme_paths"] = paths;
    if (take_flag("activation_checkpointing.cpu_checkpointing") == true) {
      set("offload.activations", "host");
      set("offload.recompute", "full");
    }
  }

  void read_transport() {
    const auto formats = job::key_types::choice<std::string>(
        {{"fp32", "fp32"}, {"bf16", "bf16"}, {"bfp16", "bf16"}, {"fp16", "bf16"}});
    const std::optional<std::string> format = take_as("communication_data_type", formats);
    if (take_flag("zero_optimization.zero_quantized_gradients") == true) {
      set("parallel.transport", "int8");
      differences_.emplace_back("quantized gradients are int8, rounded at random, and summed in fp32");
    } else if (format) {
      set("parallel.transport", *format);
      if (format != "fp32")
        differences_.emplace_back("16-bit gradients are sent in bf16, and summed in fp32");
    }
  }

  std::string source_;
  std::map<std::string, Json> unread_;  // by dotted name
  Job job_;
  std::map<std::string, job::Setting> chosen_;  // by job key
  std::vector<std::string> missing_, differences_;
};

}  // namespace

std::string import_deepspeed(const std::filesystem::path& path) {
  const std::string source = path.string();
  const Json config =
      Json::parse(to_strict_json(job::to_utf8(read_file(path, job::kMaxYamlBytes), source)), source);
  if (config.object() == nullptr)
    throw InputError("{}: a DeepSpeed config is a JSON object, such as {{\"train_batch_size\": 32}}.",
                     source);
  return Importer(config, source).yaml();
}

}  // namespace strata::launcher
