#include "launcher/command_line.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <span>

#include "core/error.h"
#include "core/text.h"
#include "job/key_types.h"
#include "job/reference.h"
#include "launcher/commands/commands.h"

namespace strata::launcher {
namespace {

using Command = Invocation::Command;
using job::key_types::whole;

// Options are parsed as job keys are, so that 1e3 is a whole number and errors read alike.
template <typename T, typename Target>
CLI::Option* add_option(CLI::App& command, const std::string& name, Target& target,
                        const job::key_types::Format<T>& format, const std::string& meaning) {
  const auto read = [name, &target, format](const std::string& text) {
    if (to_lower(text) == "auto") return;
    const std::optional<T> value = format.parse(job::Setting::bare(text), {});
    if (!value) throw InputError("{} is {}, but it takes {}.", name, quote(text), format.accepts);
    target = T(*value);
  };
  return command.add_option_function<std::string>(name, read, meaning)->type_name("N");
}

// The same, for an option whose help shows its default.
template <typename T>
void add_number(CLI::App& command, const std::string& name, T& target,
                const job::key_types::Format<T>& format, const std::string& meaning) {
  add_option(command, name, target, format, meaning)->default_str(format.print(target).text);
}

void add_argument(CLI::App& command, const char* name, std::string& target, const char* meaning) {
  command.add_option(name, target, meaning)->required()->type_name("");
}

CLI::App& add_command(CLI::App& parent, const std::string& name, Command command, Invocation& invocation,
                      const std::string& meaning) {
  return *parent.add_subcommand(name, meaning)->callback([&invocation, command] {
    invocation.command = command;
  });
}

void add_job(CLI::App& command, Invocation& invocation) {
  add_argument(command, "JOB.yaml", invocation.job_path, "The job file");
  command.add_option("KEY=VALUE", invocation.overrides, "Overrides a key, as in optimizer.lr=1e-4")
      ->type_name("");
}

void add_json(CLI::App& command, Invocation& invocation) {
  command.add_flag("--json", invocation.json,
                   "Print one JSON document, and nothing else, on standard output");
}

void add_generate_options(CLI::App& command, engine::GenerateRequest& request) {
  add_argument(command, "MODEL", request.model, "A model folder, a run folder, a checkpoint or a Hub id");
  command
      .add_option("--prompt", request.prompt,
                  "A message to answer, or text to continue if the model has no chat template")
      ->required();
  command.add_option("--system", request.system, "A system message to come before it");
  const auto read_variables = [&request](std::vector<std::string> pairs) {
    for (std::string& pair : pairs) {
      if (pair.starts_with('=') || pair.find('=') == std::string::npos)
        throw InputError("--variable is {}, but it takes NAME=VALUE, as in enable_thinking=false.",
                         quote(pair));
      pair.insert(0, "data.template_variables.");
    }
    request.variables = job_of_overrides(pairs).data.template_variables;
  };
  command
      .add_option_function<std::vector<std::string>>(
          "--variable", read_variables, "Passed to the chat template, as in enable_thinking=false")
      ->allow_extra_args(false)
      ->type_name("NAME=VALUE");
  command.add_flag("--raw", request.raw, "Continue the text, without the chat template");
  add_number(command, "--max-tokens", request.max_tokens, whole(1), "The most tokens to add");
  add_number(command, "--temperature", request.temperature, job::key_types::non_negative(),
             "0 always takes the likeliest token");
  add_number(command, "--top-k", request.top_k, whole(0),
             "Sample among this many likeliest tokens; 0: among all");
  add_number(command, "--seed", request.seed, whole(0), "Decides the sample");
  for (const char* name : {"device", "threads", "train.precision"}) {
    const job::JobKey* key = job::find_job_key(name);
    const auto read = [&request, key](const std::string& text) {
      Job job{.device = request.device, .threads = request.threads};
      job.train.precision = request.precision;
      key->assign(job::Setting::bare(text), {}, job);
      if (job.train.precision == job::kFp8Precision)
        throw InputError(
            "--precision is 'fp8', which is only for training steps. Use bf16, as evaluations do.");
      request.device = job.device;
      request.threads = job.threads;
      request.precision = job.train.precision;
    };
    command
        .add_option_function<std::string>(
            fmt::format("--{}", key->leaf()), read,
            fmt::format("As the job key: {}", key->leaf() == "precision"
                                                  ? job::key_types::float_type().accepts
                                                  : key->type.accepts))
        ->default_str("auto");
  }
}

void add_checkpoint_commands(CLI::App& parent, Invocation& invocation) {
  const auto add = [&](const char* name, Command which, const char* meaning) -> CLI::App& {
    CLI::App& command = add_command(parent, name, which, invocation, meaning);
    add_json(command, invocation);
    return command;
  };
  constexpr const char* kCheckpoint = "A checkpoint, or a run folder for its newest";
  add_argument(add("list", run_ckpt_list, "List a run's checkpoints"), "RUN", invocation.path,
               "A run folder");
  add_argument(add("inspect", run_ckpt_inspect, "Show the job, and each tensor's statistics"), "CKPT",
               invocation.path, kCheckpoint);
  add_argument(add("verify", run_ckpt_verify, "Check every byte; exit with 1 if a file is bad"), "CKPT",
               invocation.path, kCheckpoint);
  CLI::App& diff = add("diff", run_ckpt_diff, "Compare two states; exit with 1 if they differ");
  add_argument(diff, "A", invocation.path, kCheckpoint);
  add_argument(diff, "B", invocation.other_path, kCheckpoint);

  engine::ExportRequest& request = invocation.export_;
  CLI::App& write = add("export", run_ckpt_export, "Write a Hugging Face folder, or all state as HDF5");
  add_argument(write, "CKPT", request.checkpoint, kCheckpoint);
  using Format = engine::ExportRequest::Format;
  add_option(write, "--to", request.format,
             job::key_types::choice<Format>(
                 {{"hf", Format::hugging_face}, {"peft", Format::peft}, {"hdf5", Format::hdf5}}),
             "The format")
      ->required()
      ->type_name("hf|peft|hdf5");
  write.add_option("--out", request.out, "The new folder or file")->required()->type_name("PATH");
  add_option(write, "--dtype", request.dtype, job::key_types::float_type(),
             "For hf; auto is the run's export.dtype")
      ->type_name("fp32|bf16");
}

void add_planning(CLI::App& app, Invocation& invocation) {
  const auto add_file = [](CLI::App& command, const std::string& name, std::filesystem::path& path,
                           const std::string& meaning) {
    const auto read = [name, &path](const std::string& text) {
      if (text.empty()) throw InputError("{} is empty, but it takes a file.", name);
      path = text;
    };
    command.add_option_function<std::string>(name, read, meaning)->type_name("FILE");
  };
  CLI::App& plan =
      add_command(app, "plan", run_plan, invocation, "Find the fastest way to train a job on a cluster");
  add_job(plan, invocation);
  add_file(plan, "--cluster", invocation.cluster_file,
           "The cluster file; without it, a profile of this command's ranks");
  add_file(plan, "--out", invocation.out_file,
           "Write the job with the best plan's keys, and print its launch line");
  add_file(plan, "--trace", invocation.trace_file, "Write a Chrome trace of the best plan's simulated step");
  add_json(plan, invocation);

  CLI::App& profile = add_command(app, "profile", run_profile, invocation,
                                  "Measure the ranks' devices and links, and print a cluster file");
  profile
      .add_option("KEY=VALUE", invocation.overrides,
                  "The job keys device, threads, memory.device, offload.nvme_paths and offload.io")
      ->type_name("");
  add_file(profile, "--out", invocation.out_file, "Write it to this file too");
}

void add_launch(CLI::App& app, Invocation& invocation) {
  launch::Request& request = invocation.launch;
  CLI::App& command =
      add_command(app, "launch", run_launch, invocation, "Train under mpirun, and restart after a failure");
  add_option(command, "-n", request.ranks, whole(1, 65536), "The number of ranks")->required();
  command.add_option("--hostfile", request.hostfile, "A line for each host, as in: node7 slots=8")
      ->type_name("FILE");
  add_number(command, "--max-restarts", request.max_restarts, whole(0), "The most restarts");
  add_job(command, invocation);
}

void add_commands(CLI::App& app, Invocation& invocation) {
  CLI::App& train = add_command(app, "train", run_train, invocation, "Train a model");
  add_job(train, invocation);
  train.add_flag("--trace", invocation.trace,
                 "Write trace.json, a Chrome trace of the first steps on every rank");
  train.footer(job::job_keys_as_help());
  add_launch(app, invocation);

  CLI::App& eval = add_command(app, "eval", run_eval, invocation, "Measure loss and perplexity on data.eval");
  add_job(eval, invocation);
  add_json(eval, invocation);

  add_generate_options(add_command(app, "generate", run_generate, invocation, "Sample text from a model"),
                       invocation.generate);

  CLI::App& data = *app.add_subcommand("data", "Look at a job's data, or tokenize it")->require_subcommand(1);
  CLI::App& show = add_command(data, "show", run_data_show, invocation,
                               "Show the first documents, with trained tokens marked");
  add_job(show, invocation);
  add_number(show, "--rows", invocation.rows, whole(0), "Documents to show");
  add_json(show, invocation);
  CLI::App& prepare =
      add_command(data, "prepare", run_data_prepare, invocation, "Tokenize data.train once, into HDF5");
  add_job(prepare, invocation);
  prepare.add_option("--out", invocation.prepared_path, "The file to make")->required()->type_name("FILE.h5");

  add_checkpoint_commands(
      *app.add_subcommand("ckpt", "Look at checkpoints, and export them")->require_subcommand(1), invocation);
  CLI::App& report = add_command(app, "report", run_report, invocation, "Write a run's report.html");
  add_argument(report, "RUN", invocation.path, "A run folder");
  CLI::App& deepspeed = add_command(app, "import-deepspeed", run_import_deepspeed, invocation,
                                    "Print the job keys that match a DeepSpeed config");
  add_argument(deepspeed, "CONFIG.json", invocation.path, "The DeepSpeed config");

  add_planning(app, invocation);
  add_json(
      add_command(app, "doctor", run_doctor, invocation, "Check this machine's devices, kernels and limits"),
      invocation);
}

// Returns the command that `arguments` start with, such as "strata data show".
std::string check_command(const CLI::App& app, const std::vector<std::string>& arguments) {
  std::string above = "strata";
  const CLI::App* parent = &app;
  for (size_t depth = 0;; ++depth) {
    std::vector<std::string> names;
    for (const CLI::App* command : parent->get_subcommands({})) names.push_back(command->get_name());
    if (names.empty() || (depth < arguments.size() && arguments[depth].starts_with('-'))) return above;
    if (depth == arguments.size())
      throw InputError("{0} needs a command: {1}. See {0} --help.", above, list_of(names));
    const std::string& word = arguments[depth];
    if (std::ranges::count(names, word) == 0)
      throw InputError("{} is not a command of {}. {}", quote(word), above,
                       job::key_types::suggest(word, names));
    above += " " + word;
    parent = parent->get_subcommand(word);
  }
}

// For a shell: the commands, options and job keys that could be the last of `words`, a line each.
std::string completions(const CLI::App& app, std::span<const std::string> words) {
  const CLI::App* command = &app;
  for (; words.size() > 1; words = words.subspan(1)) {
    const auto named =
        command->get_subcommands([&](const CLI::App* each) { return each->check_name(words[0]); });
    if (named.empty()) break;
    command = named.front();
  }
  const std::string typed = words.empty() ? "" : words.back();
  std::string lines;
  const auto offer = [&](const std::string& word) {
    if (word.starts_with(typed)) lines += word + '\n';
  };
  const auto takes = [&](const char* argument) { return command->get_option_no_throw(argument) != nullptr; };
  if (typed.starts_with('-')) {
    for (const CLI::Option* option : command->get_options())
      if (option->nonpositional()) offer(option->get_name());
    return lines;
  }
  for (const CLI::App* inner : command->get_subcommands({})) offer(inner->get_name());
  bool wants_value = false, has_job = !takes("JOB.yaml");
  for (const std::string& word : words.first(std::max<size_t>(words.size(), 1) - 1)) {
    const CLI::Option* option = word.starts_with('-') ? command->get_option_no_throw(word) : nullptr;
    has_job = has_job || (!wants_value && !word.starts_with('-'));
    wants_value = option != nullptr && option->get_expected_min() > 0;
  }
  if (takes("KEY=VALUE") && has_job && !wants_value) {
    for (const job::JobKey& key : job::job_keys()) offer(std::string(key.name) + '=');
  }
  return lines;
}

}  // namespace

Invocation parse_command_line(const std::vector<std::string>& arguments) {
  Invocation invocation;
  CLI::App app("Strata trains transformer language models.", "strata");
  app.set_version_flag("--version", "strata " STRATA_VERSION, "Print the version and exit");
  app.require_subcommand(1);
  add_commands(app, invocation);
  if (!arguments.empty() && arguments.front() == "--complete")
    return {.text = completions(app, std::span(arguments).subspan(1))};
  const std::string command = check_command(app, arguments);
  try {
    app.parse(std::vector<std::string>(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::CallForVersion& version) {
    return {.text = fmt::format("{}\n", version.what())};
  } catch (const CLI::CallForHelp&) {
    return {.text = app.help()};
  } catch (const CLI::ExtrasError& error) {
    const bool looks_like_key = std::string_view(error.what()).find_first_of(".=") != std::string_view::npos;
    throw InputError("{}.{} See {} --help.", error.what(),
                     looks_like_key ? " Job keys are set as KEY=VALUE, without dashes." : "", command);
  } catch (const CLI::ParseError& error) {
    throw InputError("{}. See {} --help.", error.what(), command);
  }
  return invocation;
}

}  // namespace strata::launcher
