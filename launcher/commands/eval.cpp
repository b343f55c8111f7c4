#include "launcher/commands/commands.h"

namespace strata::launcher {

int run_eval(const Invocation& invocation, const engine::Environment& process) {
  const auto evaluate = [&](const Job& job, const engine::Environment& environment, Reporter& reporter) {
    const engine::Evaluation result = engine::evaluate(job, environment, reporter);
    if (environment.world->ranks().rank() != 0) return;
    const auto line_of = [](const engine::Evaluation& each) {
      return fmt::format("loss {:.4f}, perplexity {:.2f}, over {} tokens\n", each.loss, each.perplexity,
                         each.tokens);
    };
    std::string text = line_of(result);
    for (const engine::Evaluation& set : result.sets) text += fmt::format("{}: {}", set.name, line_of(set));
    print_result(invocation.json ? Json(result.to_json()).dump() + '\n' : text);
  };
  Console console = console_on_standard_error();
  return run_on_ranks(
      process, [&] { return invocation.read_job(); }, console, evaluate);
}

}  // namespace strata::launcher
