#include "launcher/command_line.h"

#include <CLI/CLI.hpp>

#include "core/error.h"
#include "core/text.h"
#include "engine/job/key_types.h"
#include "engine/job/reference.h"

namespace strata {
namespace {

using Command = Invocation::Command;

constexpr std::string_view kUnsupportedCommands[] = {"plan",   "profile",          "ckpt",        "launch",
                                                     "report", "import-deepspeed", "data prepare"};

// Options are parsed as job keys are, so that 1e3 is a whole number and errors read alike.
template <typename T, typename Target>
CLI::Option* add_option(CLI::App& command, const std::string& name, Target& target,
                        const key_types::Format<T>& format, const std::string& meaning) {
  const auto read = [name, &target, format](const std::string& text) {
    if (to_lower(text) == "auto") return;
    const std::optional<T> value = format.parse(Setting::bare(text), {});
    if (!value) throw InputError("{} is {}, but it takes {}.", name, quote(text), format.accepts);
    target = *value;
  };
  return command.add_option_function<std::string>(name, read, meaning)->type_name("N");
}

CLI::App& add_command(CLI::App& parent, const std::string& name, Command command, Invocation& invocation,
                      const std::string& meaning) {
  return *parent.add_subcommand(name, meaning)->callback([&invocation, command] {
    invocation.command = command;
  });
}

void add_job(CLI::App& command, Invocation& invocation) {
  command.add_option("JOB.yaml", invocation.job_path, "The job file")->required()->type_name("");
  command.add_option("KEY=VALUE", invocation.overrides, "Overrides a key, as in optimizer.lr=1e-4")
      ->type_name("");
}

void add_json(CLI::App& command, Invocation& invocation) {
  command.add_flag("--json", invocation.json,
                   "Print one JSON document, and nothing else, on standard output");
}

void add_generate_options(CLI::App& command, GenerateRequest& request) {
  using key_types::whole;
  command.add_option("MODEL", request.model, "A model folder, a run folder or a Hub id")
      ->required()
      ->type_name("");
  command.add_option("--prompt", request.prompt, "The text to continue")->required();
  add_option(command, "--max-tokens", request.max_tokens, whole(1), "The most tokens to add")
      ->default_str(std::to_string(request.max_tokens));
  add_option(command, "--temperature", request.temperature, key_types::non_negative(),
             "0 always takes the likeliest token")
      ->default_str(print_real(request.temperature));
  add_option(command, "--top-k", request.top_k, whole(0),
             "Sample among this many likeliest tokens; 0: among all")
      ->default_str(std::to_string(request.top_k));
  add_option(command, "--seed", request.seed, whole(0), "Decides the sample")
      ->default_str(std::to_string(request.seed));
  for (const char* name : {"device", "threads", "train.precision"}) {
    const JobKey* key = find_job_key(name);
    const auto read = [&request, key](const std::string& text) {
      Job job{.device = request.device, .threads = request.threads};
      job.train.precision = request.precision;
      key->assign(Setting::bare(text), {}, job);
      request.device = job.device;
      request.threads = job.threads;
      request.precision = job.train.precision;
    };
    command
        .add_option_function<std::string>(fmt::format("--{}", key->leaf()), read,
                                          fmt::format("As the job key: {}", key->type.accepts))
        ->default_str("auto");
  }
}

void add_commands(CLI::App& app, Invocation& invocation) {
  CLI::App& train = add_command(app, "train", Command::train, invocation, "Train a model");
  add_job(train, invocation);
  train.add_flag("--trace", invocation.trace,
                 "Write trace.json, a Chrome trace of the first steps on every rank");
  train.footer(job_keys_as_help());

  CLI::App& eval =
      add_command(app, "eval", Command::eval, invocation, "Measure loss and perplexity on data.eval");
  add_job(eval, invocation);
  add_json(eval, invocation);

  add_generate_options(
      add_command(app, "generate", Command::generate, invocation, "Sample text from a model"),
      invocation.generate);

  CLI::App& data = *app.add_subcommand("data", "Look at a job's data")->require_subcommand(1);
  CLI::App& show = add_command(data, "show", Command::data_show, invocation,
                               "Show the first documents, with trained tokens marked");
  add_job(show, invocation);
  add_option(show, "--rows", invocation.rows, key_types::whole(0), "Documents to show")
      ->default_str(std::to_string(invocation.rows));
  add_json(show, invocation);

  add_json(add_command(app, "doctor", Command::doctor, invocation,
                       "Check this machine's devices, kernels and limits"),
           invocation);
}

// Returns the command that `arguments` start with, such as "strata data show".
std::string check_command(const CLI::App& app, const std::vector<std::string>& arguments) {
  std::string typed;
  const CLI::App* parent = &app;
  for (size_t depth = 0;; ++depth) {
    std::vector<std::string> names;
    for (const CLI::App* command : parent->get_subcommands({})) names.push_back(command->get_name());
    std::string above = typed.empty() ? "strata" : "strata " + typed;
    const std::string choices = key_types::list_of({names.begin(), names.end()});
    if (names.empty() || (depth < arguments.size() && arguments[depth].starts_with('-'))) return above;
    if (depth == arguments.size())
      throw InputError("{0} needs a command: {1}. See {0} --help.", above, choices);
    const std::string& word = arguments[depth];
    typed += typed.empty() ? word : " " + word;
    for (const std::string_view unsupported : kUnsupportedCommands) {
      if (typed == unsupported)
        throw InputError("This version of Strata does not support 'strata {}'.", typed);
    }
    if (std::find(names.begin(), names.end(), word) == names.end()) {
      const std::string nearest = nearest_word(word, names);
      throw InputError(
          "{} is not a command of {}. {}", quote(word), above,
          nearest.empty() ? fmt::format("Use {}.", choices) : fmt::format("Did you mean {}?", nearest));
    }
    parent = parent->get_subcommand(word);
  }
}

}  // namespace

Invocation parse_command_line(const std::vector<std::string>& arguments) {
  Invocation invocation;
  CLI::App app("Strata trains transformer language models.", "strata");
  app.set_version_flag("--version", "strata " STRATA_VERSION, "Print the version and exit");
  app.require_subcommand(1);
  add_commands(app, invocation);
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

}  // namespace strata
