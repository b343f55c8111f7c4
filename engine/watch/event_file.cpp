#include <event.pb.h>

#include <bit>

#include "core/clock.h"
#include "core/error.h"
#include "engine/watch/dashboards.h"

namespace strata::engine {
namespace {

static_assert(std::endian::native == std::endian::little);

// CRC-32C, rotated and offset as the record format asks.
uint32_t masked_checksum(std::string_view bytes) {
  uint32_t sum = ~0U;
  for (const unsigned char byte : bytes) {
    sum ^= byte;
    for (int bit = 0; bit < 8; ++bit) sum = (sum >> 1) ^ (sum % 2 * 0x82f63b78U);
  }
  return std::rotr(~sum, 15) + 0xa282ead8U;
}

template <typename Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

tensorboard::Event event_at(int64_t step) {
  tensorboard::Event event;
  event.set_wall_time(unix_seconds());
  event.set_step(step);
  return event;
}

// Readers take files in the order of their names.
File create_in(const std::filesystem::path& folder) {
  std::error_code ignored;  // creating the file then fails, and says why
  std::filesystem::create_directory(folder, ignored);
  return File::create(folder / fmt::format("events.out.tfevents.{:.6f}.strata", unix_seconds()));
}

}  // namespace

EventFile::EventFile(const std::filesystem::path& folder, int64_t first_step) : file_(create_in(folder)) {
  tensorboard::Event version = event_at(0), start = event_at(first_step);
  version.set_file_version("brain.Event:2");
  append(version.SerializeAsString());
  start.mutable_session_log()->set_status(tensorboard::SessionLog::START);
  append(start.SerializeAsString());
}

void EventFile::add_scalars(int64_t step, std::initializer_list<std::pair<const char*, double>> scalars) {
  tensorboard::Event event = event_at(step);
  for (const auto& [tag, number] : scalars) {
    tensorboard::Summary::Value& value = *event.mutable_summary()->add_value();
    value.set_tag(tag);
    value.set_simple_value(static_cast<float>(number));
  }
  append(event.SerializeAsString());
}

void EventFile::append(std::string_view event) {
  const std::string length = bytes_of(uint64_t{event.size()});
  file_.write(length + bytes_of(masked_checksum(length)) + std::string(event) +
              bytes_of(masked_checksum(event)));
}

}  // namespace strata::engine
