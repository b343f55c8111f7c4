#include "launcher/commands/commands.h"

namespace strata::launcher {

int run_eval(const Invocation& invocation, const engine::Environment& process) {
  const auto evaluate = [&](const Job& job, const engine::Environment& environment, Reporter& reporter) {
    const engine::Evaluation result = engine::evaluate(job, environment, reporter);
    if (environment.world->ranks().rank() != 0) return;
    const Json json =
        Json::Object{{"loss", result.loss}, {"perplexity", result.perplexity}, {"tokens", result.tokens}};
    print_result(invocation.json ? json.dump() + '\n'
                                 : fmt::format("loss {:.4f}, perplexity {:.2f}, over {} tokens\n",
                                               result.loss, result.perplexity, result.tokens));
  };
  Console console = console_on_standard_error();
  return run_on_ranks(
      process, [&] { return invocation.read_job(); }, console, evaluate);
}

}  // namespace strata::launcher
