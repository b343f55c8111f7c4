#include "tests/docs/rehearsal.h"

#include <fmt/format.h>

#include <algorithm>
#include <span>

#include "core/error.h"
#include "job/yaml.h"
#include "launcher/job_file.h"
#include "tests/docs/mentions.h"
#include "tests/docs/stand_ins.h"

namespace strata::docs {
namespace {

std::string replaced(std::string text, std::span<const Replacement> table) {
  for (const Replacement& each : table) text = replace_all(text, each.pattern, each.by);
  return text;
}

// No command reaches the Hub, another host or a GPU.
Outcome run_in(const fs::path& folder, const fs::path& hub_cache, const std::string& line) {
  Lines variables = {fmt::format("PATH={}:{}/bin:{}", STRATA_PROGRAMS, folder.string(), std::getenv("PATH")),
                     "HOME=" + folder.string(),
                     "HF_HUB_CACHE=" + hub_cache.string(),
                     "HF_HUB_OFFLINE=1",
                     "CUDA_VISIBLE_DEVICES=",
                     "OMPI_ALLOW_RUN_AS_ROOT=1",
                     "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
                     "OMPI_MCA_rmaps_base_oversubscribe=1",
                     "OMPI_MCA_btl=self,vader",
                     "OMPI_MCA_plm_rsh_agent=false"};
  if (const char* path = std::getenv("LD_LIBRARY_PATH"))
    variables.push_back(fmt::format("LD_LIBRARY_PATH={}", path));
  return Process({.arguments = {"/usr/bin/timeout", "120", "bash", "-eo", "pipefail", "-c",
                                "exec </dev/null\n" + line},
                  .variables = variables,
                  .folder = folder})
      .wait();
}

class TinyHub {
 public:
  TinyHub() {
    const std::string commit(40, 'a');
    folder_.write("job.yaml", kSmallJob);
    folder_.write("my-text.txt", "One step on this makes a model.");
    for (const HubModel& model : kHubModels) {
      const std::string config =
          model.model_type == std::string_view("gpt2")
              ? "n_embd: 16, n_head: 2, n_layer: 2, n_positions: 1024"
              : "hidden_size: 16, intermediate_size: 16, num_hidden_layers: 2, num_attention_heads: 2, "
                "num_key_value_heads: 2, head_dim: 8, max_position_embeddings: 4096";
      const fs::path root = "models--" + replace_all(model.id, "/", "--"),
                     snapshot = root / "snapshots" / commit;
      folder_.write(root / "refs/main", commit);
      folder_.write(root / ".no_exist" / commit / "special_tokens_map.json", "");
      if (!model.has_chat_template) folder_.write(root / ".no_exist" / commit / "chat_template.jinja", "");
      const Outcome outcome =
          run_in(path(), path(),
                 fmt::format(
                     "strata train job.yaml train.steps=1 threads=1 'model.config={{model_type: {0}, {1}}}'\n"
                     "mkdir {2}/snapshots; mv runs/demo/model {3}; rm -r runs",
                     model.model_type, config + model.more_keys, root.string(), snapshot.string()));
      if (outcome.status != 0) throw Error("The stand-in for {} failed: {}", model.id, outcome.err);
      if (model.has_chat_template)
        fs::copy("configs/chat/plain.jinja", path() / snapshot / "chat_template.jinja");
    }
  }

  const fs::path& path() const { return folder_.path(); }

 private:
  TemporaryFolder folder_;
};

// The fewest that the job's layout needs.
int64_t ranks_of(const Job& job) {
  int64_t ranks = 0;
  for (const auto& stage : job.parallel.stages) ranks += std::ssize(stage.ranks);
  return ranks > 0 ? ranks
                   : job.parallel.data.value_or(1) * job.parallel.tensor.value_or(1) *
                         job.parallel.pipeline.value_or(1);
}

}  // namespace

Rehearsal::Rehearsal() {
  for (const fs::path& file : fs::recursive_directory_iterator("configs")) {
    if (fs::is_directory(file)) continue;
    const std::string text = contents_of(file);
    folder_.write(file, file.extension() == ".yaml" ? replaced(text, kPathStandIns) : text);
  }
  for (const auto& [name, source] : kCopiedFiles) folder_.write(name, contents_of(source));
  for (const auto& [name, text] : kWrittenFiles) folder_.write(name, text);
  fs::permissions(folder_.path() / "bin/srun", fs::perms::owner_all);
  folder_.write("job.yaml", kSmallJob);
  folder_.write("small.yaml", kSmallJob);
}

Outcome Rehearsal::run(const std::string& line) const {
  static const TinyHub hub;
  return run_in(folder_.path(), hub.path(), exports_ + line);
}

Lines Rehearsal::follow(const Page& page) {
  for (const Block& block : page.blocks) {
    origin_ = block.origin;
    try {
      follow(block);
    } catch (const InputError& error) {
      note(error.what());
    }
  }
  return faults_;
}

Lines Rehearsal::try_config(const fs::path& path) {
  origin_ = path;
  const std::string text = contents_of(folder_.path() / path);
  Lines comments;
  for (const std::string& line : split_lines(text)) {
    const Lines command = find_all(line, R"(^#.*?\b((?:strata|mpirun|sbatch) .*))");
    if (!comments.empty() && comments.back().ends_with('\\'))
      comments.push_back(line.substr(1));
    else if (!command.empty())
      comments.push_back(command.front());
  }
  const Lines commands = commands_of(comments);
  const auto runs_it_plainly = [&](const std::string& line) {
    return line.ends_with("train " + path.string());
  };
  if (parse_yaml(text, origin_).find("nodes") != nullptr)
    plan_on(path);
  else if (std::ranges::none_of(commands, runs_it_plainly))
    train(path);
  for (const std::string& command : commands) type(command);
  return faults_;
}

void Rehearsal::follow(const Block& block) {
  if (block.language == "yaml") {
    try_yaml(fmt::format("{}\n", fmt::join(block.lines, "\n")));
  } else if (block.language == "sh" || block.language == "bash") {
    for (const std::string& command : commands_of(block.lines)) type(command);
  } else if (block.language == "console") {
    Lines typed;
    for (const std::string& line : block.lines) {
      if (!typed.empty() && typed.back().ends_with('\\'))
        typed.push_back(line);
      else if (line.starts_with("$ "))
        typed.push_back(line.substr(2));
    }
    if (typed.empty()) note("the console block has no line that starts with `$ `");
    for (const std::string& command : commands_of(typed)) type(command);
  } else if (has_match(block.language, kTextLanguages)) {
    for (const std::string& shown : commands_of(block.lines)) {
      const std::string line = replaced(shown, kPathStandIns);
      if (has_match(line, kRunPrograms) || has_match(line, kScripts) ||
          has_match(line, R"(^(\$ |[a-z_.]+:( \{|$)))"))
        note(fmt::format("`{}` belongs in a block marked sh, console or yaml", line));
    }
  } else if (!has_match(block.language, kSourceLanguages)) {
    note(fmt::format("tests/docs/stand_ins.h has no rule for blocks of {}", block.language));
  }
}

void Rehearsal::type(const std::string& line) {
  const Lines promised = find_all(line, R"(# exits with (\d+))");
  const int status = promised.empty() ? 0 : std::stoi(promised.front());
  for (std::string command : split_lines(replace_all(replace_all(line, " +#.*", ""), " *(&&|;) *", "\n"))) {
    const std::string bare = replace_all(command, R"(^(sudo |\w+=\S* )+)", "");
    if (!has_match(replaced(bare, kPathStandIns), kRunPrograms)) {
      for (const std::string& fault : check_unrun_command(bare)) note(fault);
      continue;
    }
    command = replaced(replaced(command, kPathStandIns), kCommandStandIns);
    const Outcome outcome = run(command);
    if (outcome.status != status)
      note(fmt::format("`{}` exits with {}, not {}:\n{}", command, outcome.status, status, outcome.err));
    if (command.starts_with("export ")) exports_ += command + "\n";
  }
}

// A whole job becomes job.yaml. Each block trains into a folder of its own, and leaves the job's to the
// page's commands.
void Rehearsal::try_yaml(const std::string& text) {
  const std::string moved = replaced(text, kPathStandIns);
  const Setting settings = parse_yaml(moved, origin_);
  if (settings.find("nodes") != nullptr) return plan_on(folder_.write("shown.yaml", moved).filename());
  if (settings.kind != Setting::Kind::map) return note("the block is no job, part of a job or cluster file");
  const std::string output = "output=runs/block-" + origin_.substr(origin_.rfind(':') + 1);
  if (settings.find("output") != nullptr) return train(folder_.write("job.yaml", moved).filename(), {output});
  Lines overrides = {output};
  for (const Setting& section : settings.items)
    overrides.push_back(section.name + "=" + to_flow_yaml(section));
  train("small.yaml", overrides);
}

void Rehearsal::train(const std::string& job_file, const Lines& overrides) {
  // Keys must also agree with each other at their full size.
  const Job job = read_job(folder_.path() / job_file, overrides);
  validate(job, JobUse::train);
  std::string line = ranks_of(job) > 1 ? fmt::format("mpirun -np {} ", ranks_of(job)) : "";
  line += "strata train " + job_file;
  for (const std::string& text : overrides) line += " '" + replace_all(text, "'", R"('\'')") + "'";
  type(line);
}

// On one card, since a search of thousands is slow.
void Rehearsal::plan_on(const std::string& cluster_file) {
  type("strata plan small.yaml parallel.data=1 parallel.tensor=1 parallel.pipeline=1 --cluster " +
       cluster_file);
}

void Rehearsal::note(const std::string& fault) {
  faults_.push_back(origin_ + ": " + fault);
}

}  // namespace strata::docs
