#include "parallel/verifier/verify.h"

namespace strata {

void verify(const std::vector<Program>& programs, const Seat& seat) {
  verify_memory(programs, seat.plan());
  verify_order(programs);
  for (const Program& program : programs) {
    verify_flow(program, seat);
    verify_gradients(program, seat);
    verify_results(program, seat);
  }
}

Error program_fault(const Program& program, std::string_view fault) {
  return Error("The {} program is faulty: {}. Please report this.", to_text(program.kind), fault);
}

Error program_fault(const Program& program, const Action& action, std::string_view fault) {
  return program_fault(
      program, fmt::format("action {} ({}) {}", &action - program.actions.data(), to_text(action), fault));
}

}  // namespace strata
