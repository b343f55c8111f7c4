#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "planner/cluster/cluster.h"

namespace strata::planner {

constexpr int64_t kClusterVersion = 1;

// An unknown, repeated, missing or ill-typed key is an InputError with its file, line and likely intent.
Cluster parse_cluster(std::string_view yaml, std::string_view source);
Cluster read_cluster(const std::filesystem::path& path);

// Only a few letters do: host names go into a command, and mpirun gives commas and colons a meaning.
bool suits_host_name(unsigned char letter);

// With every card's figures inline, to four digits.
std::string to_yaml(const Cluster& cluster);

}  // namespace strata::planner
