#pragma once

#include "engine/environment.h"

namespace strata::launcher {

// From now on SIGUSR1 asks for a stop, and so do SIGTERM, SIGINT and SIGHUP once somebody hears it. Until
// then those three end the process as usual, as does a second SIGINT. SIGHUP stays ignored if it is, as under
// nohup.
engine::StopSignal& catch_stop_signals();

}  // namespace strata::launcher
