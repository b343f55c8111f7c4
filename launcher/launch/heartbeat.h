#pragma once

// Where `strata launch` sets this variable, the first rank's watchdog keeps writing this byte to standard
// error. So a job whose ranks are all frozen is noticed too.

namespace strata::launcher::launch {

inline constexpr const char* kHeartbeatVariable = "STRATA_HEARTBEAT";
inline constexpr char kHeartbeat = '\x06';

}  // namespace strata::launcher::launch
