#pragma once

// Where `strata launch` sets this variable, ranks tell it things by single bytes on standard error. That
// needs no run folder, and no message holds such a byte.

namespace strata::launcher::launch {

inline constexpr const char* kHeartbeatVariable = "STRATA_HEARTBEAT";

// The first rank's watchdog keeps writing this one. So a job whose ranks are all frozen is noticed too.
inline constexpr char kHeartbeat = '\x06';

// Before the message of an engine::FolderFault.
inline constexpr char kFolderBusy = '\x15', kFolderLost = '\x18';

}  // namespace strata::launcher::launch
