#include "core/conformance/conformance.h"

#include <utility>

#include "core/error.h"

namespace strata::conformance {

std::string run_case(Device& device, const Case& test_case) {
  try {
    test_case.check(device);
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

std::vector<Failure> run_cases(Device& device, const std::vector<Case>& cases) {
  std::vector<Failure> failures;
  for (const Case& test_case : cases) {
    std::string message = run_case(device, test_case);
    if (!message.empty()) failures.push_back({test_case.name, std::move(message), test_case.remedy});
  }
  return failures;
}

}  // namespace strata::conformance
