// A counting sort in three launches. It is stable, since each warp ranks a chunk of routes in their order.

#include "core/cuda/experts/experts.h"
#include "core/cuda/experts/rows.cuh"
#include "core/cuda/launch.cuh"

namespace strata::cuda {
namespace {

using namespace experts;

constexpr int kChunkRoutes = 1024;
constexpr int kMostPlaces = ops::RouterPolicy::kMostExperts;

template <typename T>
__device__ T& element(const View<T>& by_route, int route) {
  const auto chosen = static_cast<int>(by_route.columns);
  return by_route.row(route / chosen)[route % chosen];
}

__device__ int place_of(int expert, const View<const int32_t>& places) {
  return expert == ops::kNoExpert ? ops::kNoExpert : places.data[expert];
}

// The lanes whose place is this lane's, found a bit at a time.
__device__ unsigned lanes_with(int place, int places) {
  unsigned lanes = __ballot_sync(kAllLanes, place >= 0);
  for (int bit = 1; bit < places; bit *= 2) {
    const unsigned with_bit = __ballot_sync(kAllLanes, (place & bit) != 0);
    lanes &= (place & bit) != 0 ? with_bit : ~with_bit;
  }
  return lanes;
}

// A block is one warp. counts: [places, chunks]. A route's rank is the number of earlier routes of its chunk
// that have its place.
__global__ void rank_routes_kernel(View<const int32_t> experts, View<const int32_t> places,
                                   View<int32_t> ranks, View<int32_t> counts) {
  constexpr int in_flight = 8;
  __shared__ int seen[kMostPlaces];
  const int lane = lane_index(), place_count = static_cast<int>(counts.rows);
  const int begin = static_cast<int>(blockIdx.x) * kChunkRoutes,
            end = min(begin + kChunkRoutes, static_cast<int>(experts.rows * experts.columns));
  for (int place = lane; place < place_count; place += kWarpSize) seen[place] = 0;
  __syncwarp();
  for (int first = begin; first < end; first += in_flight * kWarpSize) {
    int own[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      const int route = first + i * kWarpSize + lane;
      own[i] = route < end ? element(experts, route) : ops::kNoExpert;
    }
#pragma unroll
    for (int& each : own) each = place_of(each, places);
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      const int route = first + i * kWarpSize + lane, place = own[i];
      const unsigned peers = lanes_with(place, place_count);
      const int rank = place < 0 ? -1 : seen[place] + __popc(peers & ((1U << lane) - 1));
      if (route < end) element(ranks, route) = rank;
      __syncwarp();
      if (place >= 0 && peers >> lane == 1) seen[place] = rank + 1;
      __syncwarp();
    }
  }
  for (int place = lane; place < place_count; place += kWarpSize) counts.row(place)[blockIdx.x] = seen[place];
}

// The warp sets each of `to` to the sum of the earlier elements of `from`, and returns the sum of all.
__device__ int sum_earlier(const int32_t* from, int32_t* to, int count) {
  int total = 0;
  for (int first = 0; first < count; first += kWarpSize) {
    const int at = first + lane_index(), own = at < count ? from[at] : 0, sum = running_sum(own);
    if (at < count) to[at] = total + sum - own;
    total += of_last_lane(sum);
  }
  return total;
}

// A block is one warp, for one place. Each count becomes the sum of the earlier chunks'.
__global__ void count_routes_kernel(View<int32_t> counts, View<int32_t> totals) {
  const int total =
      sum_earlier(counts.row(blockIdx.x), counts.row(blockIdx.x), static_cast<int>(counts.columns));
  if (lane_index() == 0) totals.data[blockIdx.x] = total;
}

// A block for each chunk. `rows` holds the ranks beforehand.
__global__ void place_routes_kernel(View<const int32_t> experts, View<const int32_t> places,
                                    View<const int32_t> earlier, View<const int32_t> totals,
                                    View<int32_t> offsets, View<int32_t> routes, View<int32_t> rows) {
  __shared__ int starts[kMostPlaces + 1];
  const auto thread = static_cast<int>(threadIdx.x), place_count = static_cast<int>(totals.columns);
  if (thread < kWarpSize) {
    const int total = sum_earlier(totals.data, starts, place_count);
    if (thread == 0) starts[place_count] = total;
  }
  __syncthreads();
  for (int place = thread; blockIdx.x == 0 && place <= place_count; place += kElementwiseThreads)
    offsets.data[place] = starts[place];

  const int begin = static_cast<int>(blockIdx.x) * kChunkRoutes,
            end = min(begin + kChunkRoutes, static_cast<int>(experts.rows * experts.columns));
  for (int route = begin + thread; route < end; route += kElementwiseThreads) {
    const int place = place_of(element(experts, route), places);
    if (place < 0) continue;
    int32_t& row = element(rows, route);
    row += starts[place] + earlier.row(place)[blockIdx.x];
    routes.data[row] = route;
  }
}

struct Counts {
  Counts(const ops::SortRoutes& op, ScratchSpace& scratch)
      : by_chunk(
            scratch.take(DType::i32, op.offsets.columns - 1, divide_up(op.experts.elements(), kChunkRoutes))),
        totals(scratch.take(DType::i32, 1, by_chunk.rows)) {}

  Tensor by_chunk, totals;
};

}  // namespace

void run(const ops::SortRoutes& op, const LaunchContext& context) {
  ScratchSpace scratch(context.scratch);
  const Counts counts(op, scratch);
  STRATA_CHECK(counts.by_chunk.rows <= kMostPlaces && op.experts.elements() <= kMaxRowColumns);
  const dim3 chunks = grid_of(counts.by_chunk.columns), warp(kWarpSize);
  launch("rank_routes", rank_routes_kernel, {chunks, warp}, context.stream, op.experts, op.places, op.rows,
         counts.by_chunk);
  launch("count_routes", count_routes_kernel, {grid_of(counts.by_chunk.rows), warp}, context.stream,
         counts.by_chunk, counts.totals);
  launch("place_routes", place_routes_kernel, {chunks, dim3(kElementwiseThreads)}, context.stream, op.experts,
         op.places, counts.by_chunk, counts.totals, op.offsets, op.routes, op.rows);
}

int64_t scratch_bytes(const ops::SortRoutes& op, const Gpu& /*gpu*/) {
  ScratchSpace scratch;
  const Counts counts(op, scratch);
  return scratch.used_bytes();
}

void preload_sort_routes() {
  preload(rank_routes_kernel);
  preload(count_routes_kernel);
  preload(place_routes_kernel);
}

}  // namespace strata::cuda
