#include "tests/checkpoint/cluster.h"

#include <algorithm>

#include "checkpoint/search.h"
#include "checkpoint/together.h"
#include "tests/checkpoint/thread_ranks.h"

namespace strata::checkpoint {

float value_at(int64_t step, int64_t element) {
  return static_cast<float>(element * 7 % 100003 * 100 + step);
}

Columns::Columns(const std::vector<int64_t>& shape, const RankGroup& ranks)
    : shape_(shape), columns_(part_of(shape[1], ranks.size(), ranks.rank())) {
  const int64_t all = shape[0] * columns_.count;
  for (const Range part : {Range{0, all / 2}, Range{all / 2, all - all / 2}}) {
    if (part.empty()) continue;
    int64_t offset = parts_.emplace_back(share_.add_part(part.count * 4), part).first;
    for (Box box : boxes_of(part, columns_.count)) {
      box.columns.first += columns_.first;
      share_.add_extent({.name = "w", .kind = std::string(kWeights), .shape = shape},
                        {.box = box, .offset = offset, .row_stride = columns_.count});
      offset += box.elements() * 4;
    }
  }
}

void Columns::write(int64_t step, ShareWriter& writer) const {
  for (const auto& [offset, part] : parts_) {
    std::vector<float> values;
    for (int64_t i = part.first; i < part.end(); ++i)
      values.push_back(value_at(step, i / columns_.count * shape_[1] + columns_.first + i % columns_.count));
    writer.write(offset, std::as_bytes(std::span(values)));
  }
}

Cluster::Cluster(std::vector<int> hosts_of_ranks, bool separate) : hosts(std::move(hosts_of_ranks)) {
  for (int host = 0; host <= *std::max_element(hosts.begin(), hosts.end()); ++host)
    disks.push_back(separate || host == 0 ? std::make_shared<ForgetfulFileSystem>() : disks.front());
}

Storage Cluster::storage(int rank) const {
  return {.files = disks[hosts[rank]].get(),
          .run_folder = root / "run",
          .run_id = "id",
          .memory_root = root / "shm",
          .local_root = root / "nvme",
          .hosts = hosts};
}

Cluster Cluster::crash(double survival, std::mt19937& random) const {
  Cluster after = *this;
  for (int host = 0; host < std::ssize(disks); ++host) {
    after.disks[host] =
        host > 0 && disks[host] == disks[0] ? after.disks[0] : disk(host).crash(survival, random);
  }
  return after;
}

std::string Cluster::save(const std::vector<int64_t>& steps,
                          const std::function<void(int64_t)>& saved) const {
  std::vector<std::string> errors(hosts.size());
  on_threads(static_cast<int>(hosts.size()), [&](RankGroup& ranks) {
    try {
      const Columns columns(shape, ranks);
      Saver saver(storage(ranks.rank()), ranks, columns.share(), options);
      for (const int64_t step : steps) {
        columns.write(step, *saver.begin({.run_id = "id", .progress = {.step = step}}, options.levels));
        EXPECT_EQ(saver.wait().back().step, step);
        if (ranks.rank() == 0 && saved) saved(step);
      }
    } catch (const OnEveryRank& error) {
      errors[ranks.rank()] = dynamic_cast<const Error&>(error).what();
    }
  });
  EXPECT_EQ(std::count(errors.begin(), errors.end(), errors.front()), std::ssize(errors));
  return errors.front();
}

Cluster::Resumed Cluster::resume() const {
  std::vector<Resumed> all(hosts.size());
  on_threads(static_cast<int>(hosts.size()), [&](RankGroup& ranks) {
    Resumed& own = all[ranks.rank()];
    RecordingReporter reporter;
    const Box box = {part_of(shape[0], ranks.size(), ranks.rank()), {0, shape[1]}};
    std::vector<float> values(box.elements());
    const auto read = [&](Reader& reader) {
      own.step = reader.manifest().progress.step;
      reader.expect(reader.manifest().tensors.at(0), box);
      reader.read(reader.manifest().tensors.at(0), box.rows.first * shape[1], values);
      EXPECT_EQ(reader.read(*reader.manifest().find_file("config.json")), "{}");
    };
    try {
      Search search(storage(ranks.rank()), ranks, reporter);
      while (search.current() != nullptr && !search.load(read)) {
      }
      for (int64_t i = 0; own.step > 0 && i < box.elements(); ++i)
        ASSERT_EQ(values[i], value_at(own.step, box.rows.first * shape[1] + i));
      tidy(storage(ranks.rank()), own.step, ranks, reporter);
    } catch (const Shared<InputError>& error) {
      own = {.refusal = error.what()};
    }
    own.notices = join_lines(reporter.notices);
  });
  for (const Resumed& each : all) EXPECT_EQ(each.step, all.front().step);
  return all.front();
}

}  // namespace strata::checkpoint
