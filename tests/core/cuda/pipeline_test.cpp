// Runs the waits of the Hopper product on a model of a GPU, whose threads advance, and whose copies and
// remote arrivals land, in a seeded order that starves some of them. The model knows no weak ordering of
// memory.

#include "core/cuda/hopper/pipeline.h"

#include <semaphore.h>

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <random>
#include <thread>

#include "tests/support.h"

namespace strata::cuda::hopper {
namespace {

// The standard one spins and yields before it sleeps, which is very slow on a busy machine.
class Semaphore {
 public:
  Semaphore() { sem_init(&handle_, 0, 0); }
  ~Semaphore() { sem_destroy(&handle_); }

  void release() { sem_post(&handle_); }
  void acquire() {
    while (sem_wait(&handle_) != 0) {
    }
  }

 private:
  sem_t handle_;
};

// Runs one actor at a time: of those that can go on, nearly always the one with the highest priority.
class Scheduler {
 public:
  using Action = std::function<void()>;
  using Condition = std::function<bool()>;

  explicit Scheduler(unsigned seed) : random_(seed) {}

  // `block` counts over all clusters.
  void add(int block, Condition can_start, Action body) {
    Actor& actor = actors_.emplace_back(block, random_(), std::move(can_start));
    actor.thread = std::jthread([this, &actor, body = std::move(body)] {
      try {
        sleep(actor);
        body();
      } catch (const Abandoned&) {  // NOLINT(bugprone-empty-catch)
      }
      actor.done = true;
      back_.release();
    });
  }

  // Gives the first fault, or "".
  std::string run() {
    const auto landing_priority = random_();
    while (fault_.empty()) {
      Actor* next = nullptr;
      const bool at_random = random_() % 8 == 0 && landing_priority % 2 == 0;
      for (Actor& actor : actors_) {
        if (actor.done || !actor.can_go_on()) continue;
        if (at_random && random_() % 8 == 0) actor.priority = random_();
        if (next == nullptr || actor.priority > next->priority) next = &actor;
      }
      if (!in_flight_.empty() && (next == nullptr || landing_priority > next->priority)) {
        std::swap(in_flight_[random_() % in_flight_.size()], in_flight_.back());
        const auto [block, land] = std::move(in_flight_.back());
        in_flight_.pop_back();
        require(!has_exited(block), "something lands in a block that has exited");
        land();
      } else if (next != nullptr) {
        resume(*next);
      } else {
        require(std::ranges::all_of(actors_, &Actor::done), "deadlock");
        break;
      }
    }
    abandoned_ = true;
    for (Actor& actor : actors_) {
      if (!actor.done) resume(actor);
    }
    return fault_;
  }

  // For the running actor.
  int block() const { return running_->block; }
  void wait_until(Condition condition) {
    Actor& actor = *running_;
    actor.can_go_on = std::move(condition);
    back_.release();
    sleep(actor);
  }
  void send(int block, Action land) { in_flight_.emplace_back(block, std::move(land)); }

  void require(bool holds, std::string_view otherwise) {
    if (!holds && fault_.empty()) fault_ = otherwise;
  }
  bool has_exited(int block) const {
    return std::ranges::all_of(actors_,
                               [&](const Actor& actor) { return actor.block != block || actor.done; });
  }

 private:
  struct Abandoned {};
  struct Actor {
    Actor(int block, uint64_t priority, Condition can_start)
        : block(block), priority(priority), can_go_on(std::move(can_start)) {}

    int block;
    uint64_t priority;
    Condition can_go_on;
    bool done = false;
    Semaphore turn;
    std::jthread thread;
  };

  void resume(Actor& actor) {
    running_ = &actor;
    actor.turn.release();
    back_.acquire();
  }
  void sleep(Actor& actor) const {
    actor.turn.acquire();
    if (abandoned_) throw Abandoned();
  }

  std::mt19937 random_;
  Semaphore back_;
  std::vector<std::pair<int, Action>> in_flight_;
  Actor* running_ = nullptr;
  bool abandoned_ = false;
  std::string fault_;
  std::deque<Actor> actors_;  // last, so that their threads end first
};

Scheduler* scheduler = nullptr;
int64_t block_bytes = 0;  // from a block's shared memory to the next one's

// The same place in block `rank` of the running actor's cluster.
template <typename T>
T& twin_of(T& own, int rank) {
  const int64_t distance = (rank - scheduler->block() % kClusterBlocks) * block_bytes;
  return *reinterpret_cast<T*>(reinterpret_cast<std::byte*>(&own) + distance);
}

void send_to_rank(int rank, Scheduler::Action land) {
  scheduler->send(scheduler->block() / kClusterBlocks * kClusterBlocks + rank, std::move(land));
}

// An mbarrier, as the PTX manual describes it.
class ModelBarrier {
 public:
  void initialize(int arrivals) { pending_ = arrivals_ = arrivals; }
  void arrive() { count(1, 0); }
  void arrive_in(int rank) {
    send_to_rank(rank, [&twin = twin_of(*this, rank)] { twin.arrive(); });
  }
  void send_to(int rank, int& place, int value) {
    send_to_rank(rank, [&twin = twin_of(*this, rank)] { twin.count(1, 4); });
    send_to_rank(rank, [&twin = twin_of(*this, rank), &to = twin_of(place, rank), value] {
      to = value;
      twin.count(0, -4);
    });
  }
  void wait(unsigned parity) {
    scheduler->wait_until([this, parity] { return parity_ != parity; });
  }

  void count(int arrivals, int bytes) {
    pending_ -= arrivals;
    bytes_ += bytes;
    scheduler->require(pending_ >= 0, "a phase has too many arrivals");
    if (pending_ != 0 || bytes_ != 0) return;
    pending_ = arrivals_;
    parity_ ^= 1;
  }

 private:
  int arrivals_ = 0, pending_ = 0, bytes_ = 0;
  unsigned parity_ = 0;
};

struct Grid {
  int tiles = 0, steps = 0, clusters = 0;
  bool last_cluster_is_held = false;  // it starts when the first has exited, as if NCCL held its place
};

struct GridOutcome {
  std::string fault;
  std::vector<int> tiles_of_block;
};

// A block has one multiplying warp, of only the lanes that arrive, and two finishing threads. In place of
// data, each copy brings the number of its tile and step.
template <int kRing>
class ModelGrid {
 public:
  ModelGrid(const Grid& grid, unsigned seed)
      : grid_(grid), blocks_(size_t{kClusterBlocks} * grid.clusters), own_(seed) {}

  GridOutcome run() {
    scheduler = &own_;
    block_bytes = sizeof(Block);
    for (int index = 0; index < std::ssize(blocks_); ++index) {
      Block& block = blocks_[index];
      block.pipeline.initialize(1, kLanes, kFinishers);
      const bool is_held = grid_.last_cluster_is_held && index / kClusterBlocks == grid_.clusters - 1;
      const auto can_start = [this, is_held] {
        return !is_held || (own_.has_exited(0) && own_.has_exited(1));
      };
      own_.add(index, can_start, [this, &block] { fetch(block); });
      for (int lane = 0; lane < kLanes; ++lane)
        own_.add(index, can_start, [this, &block, lane] { multiply(block, lane); });
      for (int i = 0; i < kFinishers; ++i) own_.add(index, can_start, [this, &block] { finish(block); });
    }
    GridOutcome outcome = {own_.run()};
    for (int rank = 0; rank < kClusterBlocks; ++rank) {
      for (int tile = 0; tile < grid_.tiles && outcome.fault.empty(); ++tile) {
        if (finished_[{rank, tile}] != kFinishers) outcome.fault = "a tile is not finished exactly once";
      }
    }
    for (const Block& block : blocks_) outcome.tiles_of_block.push_back(block.finished / kFinishers);
    scheduler = nullptr;
    return outcome;
  }

 private:
  static constexpr int kLanes = kClusterBlocks, kFinishers = 2;

  struct Block {
    Pipeline<ModelBarrier, kRing> pipeline;
    std::array<std::pair<int, int>, kClusterBlocks> stages[kStages];  // a part from each block
    std::array<int, kLanes> tile, multiplied_steps;
    int finished;
  };

  void fetch(Block& block) {
    const int own_rank = own_.block() % kClusterBlocks;
    const auto draw = [&] { return counter_++; };
    block.pipeline.fetch(grid_.tiles, grid_.steps, own_rank, draw, [&](int tile) {
      return [&, tile](int step, int stage, ModelBarrier& full) {
        full.count(1, kClusterBlocks);
        for (int rank = 0; rank < kClusterBlocks; ++rank) {
          send_to_rank(rank, [&to = twin_of(block, rank).stages[stage][own_rank],
                              &landed = twin_of(full, rank), tile, step] {
            to = {tile, step};
            landed.count(0, -1);
          });
        }
      };
    });
  }

  void multiply(Block& block, int lane) {
    int tile = -1;
    const auto multiply_step = [&](int step, int stage) {
      if (step == 0) tile = block.stages[stage][0].first;
      for (const std::pair<int, int>& part : block.stages[stage])
        own_.require(part == std::pair(tile, step), "a stage holds another step");
      const int steps = ++block.multiplied_steps[lane];
      own_.wait_until([&] { return std::ranges::min(block.multiplied_steps) >= steps; });
    };
    block.pipeline.multiply(grid_.tiles, grid_.steps, lane, multiply_step, [&] { block.tile[lane] = tile; });
  }

  void finish(Block& block) {
    block.pipeline.finish(grid_.tiles, [&](int tile, const auto& wait_for_tile) {
      wait_for_tile();
      for (const int stored : block.tile) own_.require(stored == tile, "the sums are of another tile");
      ++finished_[{own_.block() % kClusterBlocks, tile}];
      ++block.finished;
    });
  }

  Grid grid_;
  std::vector<Block> blocks_;
  int counter_ = 0;
  std::map<std::pair<int, int>, int> finished_;  // by the rank in the cluster and the tile
  Scheduler own_;
};

constexpr unsigned kOrders = 12;

TEST(HopperPipeline, FinishesEachTileOnceInAnyOrder) {
  for (const Grid grid : {Grid{1, 1, 2}, {15, 1, 1}, {9, 2, 2}, {4, 5, 2}}) {
    for (unsigned seed = 0; seed < kOrders; ++seed)
      ASSERT_EQ(ModelGrid<kAnnouncedTiles>(grid, seed).run().fault, "")
          << grid.tiles << " tiles, seed " << seed;
  }
}

TEST(HopperPipeline, LeavesNoTileToAClusterThatStartsLate) {
  const GridOutcome outcome = ModelGrid<kAnnouncedTiles>({8, 2, 2, true}, 0).run();
  EXPECT_EQ(outcome.fault, "");
  EXPECT_EQ(outcome.tiles_of_block, (std::vector{8, 8, 0, 0}));
}

TEST(HopperPipeline, WouldFailWithAShorterRing) {
  bool failed = false;
  for (unsigned seed = 0; seed < kOrders && !failed; ++seed)
    failed = !ModelGrid<kAnnouncedTiles - 1>({15, 1, 1}, seed).run().fault.empty();
  EXPECT_TRUE(failed);
}

}  // namespace
}  // namespace strata::cuda::hopper
