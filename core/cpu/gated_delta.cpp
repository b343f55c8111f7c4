#include "core/cpu/kernels.h"
#include "core/error.h"

namespace strata::cpu {

void run(const ops::GatedDelta& op, const Workers& /*workers*/) {
  throw Error("The CPU has no {} kernel.", name_of(op));
}

void run(const ops::GatedDeltaBackward& op, const Workers& /*workers*/) {
  throw Error("The CPU has no {} kernel.", name_of(op));
}

}  // namespace strata::cpu
