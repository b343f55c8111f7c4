#include "planner/cluster/cluster_file.h"

#include "planner/cluster/catalogue.h"
#include "planner/cluster/quantities.h"
#include "tests/support.h"

namespace strata::planner {
namespace {

constexpr std::string_view kTwoKinds = R"(nodes:
  - {count: 4, gpu: A100-80GB, gpus: 8, host_memory: 1TiB, network: 1600Gbit/s}
  - {count: 1, gpu: RTX-4090, gpus: 2, host_memory: 128GiB, network: 10Gbit/s, nvme: {read: 7GB/s, write: 5GB/s}}
)";

TEST(ClusterFile, NumbersCardsNodeByNode) {
  const Cluster cluster = parse_cluster(kTwoKinds, "lab.yaml");
  const std::vector<Worker> workers = cluster.workers();
  ASSERT_EQ(workers.size(), 34U);
  EXPECT_EQ(std::tuple(workers[9].node, workers[9].local, workers[9].pool), std::tuple(1, 1, 0));
  EXPECT_EQ(std::tuple(workers[33].node, workers[33].local, workers[33].pool), std::tuple(4, 1, 1));
  EXPECT_EQ(workers[0].group->network_rate, 200e9);
  EXPECT_EQ(workers[33].group->nvme.write_rate, 5e9);
  EXPECT_EQ(workers[33].card->memory_bytes, int64_t{24080} << 20);
}

TEST(ClusterFile, KnowsBlackwellCardsByTheMemoryThatCudaReports) {
  EXPECT_EQ(find_card("NVIDIA B200").value().memory_bytes, int64_t{182624} << 20);
  EXPECT_EQ(find_card("NVIDIA RTX PRO 6000 Blackwell").value().memory_bytes, int64_t{97247} << 20);
}

TEST(ClusterFile, ReadsBackWhatItWrites) {
  const Cluster cluster = parse_cluster(R"(uplink: 1Gbps
software: {overlap: no}
nodes:
  - hosts: [a, b.lab]
    site: "up: stairs"
    network: 25 GB/s
    gpu: [{like: RTX-4090, memory: 48GiB}, {name: "odd, one", memory: 8GB, fp32: 5TFLOPS, memory_bandwidth: 300GB/s}]
  - {gpu: nvidia h100, network: 10Gb/s, nvme: {read: 2GB/s, write: 1GB/s, size: 1TB}}
)",
                                        "lab.yaml");
  const Cluster again = parse_cluster(to_yaml(cluster), "written");
  EXPECT_EQ(to_yaml(again), to_yaml(cluster));
  EXPECT_EQ(again.nodes[0].count, 2);
  EXPECT_EQ(again.nodes[0].site, "up: stairs");
  EXPECT_EQ(again.nodes[0].cards[0].memory_bytes, int64_t{48} << 30);
  EXPECT_NEAR(
      again.nodes[0].cards[0].bf16.products / find_card("RTX-4090", Trainer::published)->bf16.products, 1,
      1e-3);
  EXPECT_EQ(again.nodes[0].cards[1].name, "odd, one");
  EXPECT_EQ(again.nodes[1].nvme, (Disk{2e9, 1e9, 1'000'000'000'000}));
  EXPECT_EQ(again.uplink_rate, 125e6);
  EXPECT_FALSE(again.software.overlap);
}

TEST(ClusterFile, TellsBitsFromBytes) {
  for (const char* text : {"8Gbit/s", "8 Gb/s", "8Gbps", "1GB/s", "1000 MB/s", "1e9B/s", "8000mbit/s"})
    EXPECT_EQ(parse_byte_rate(text), 1e9) << text;
  EXPECT_EQ(parse_byte_rate("1GiB/s"), 0x1p30);
  for (const char* text : {"8gb/s", "100", "10GB", "fast", "GB/s", "1,5GB/s"})
    EXPECT_EQ(parse_byte_rate(text), std::nullopt) << text;
}

TEST(ClusterFile, RefusesWithTheLineAndTheWayOut) {
  const std::pair<std::string_view, std::string_view> cases[] = {
      {"nodes:\n  - {gpu: A100}", "c.yaml:2: nodes[0].gpu is 'A100'"},
      {"nodes: [{gpu: A100}]", "A100-80GB or A100-40GB?"},
      {"nodes: [{gpu: RTX-4080}]", "RTX-4090"},
      {"nodes: [{gpu: TPU}]", "Use H100-80GB, "},
      {"nodes:\n  - gpu: L4\n    netwrok: 1GB/s", "c.yaml:3: 'netwrok' is no key of nodes[0]"},
      {"nodes: [{gpu: L4, netwrok: 1GB/s}]", "network?"},
      {"nodes:\n  - gpu: L4\n    gpu: L4", "c.yaml:3: nodes[0].gpu is repeated"},
      {"nodes:\n  - gpu: L4\n    gpu: L4", "at c.yaml:2"},
      {"node: []", "Did you mean nodes?"},
      {"", "nodes is missing"},
      {"- gpu: L4", "takes the keys"},
      {"nodes: {gpu: L4}", "starts with a dash"},
      {"version: 2\nfuture: 1", "c.yaml:1: version is '2'"},
      {"nodes: [{gpu: L4, count: 2}]", "nodes[0].network is missing"},
      {"nodes: [{gpu: L4, network: 100}]", "a rate with its unit"},
      {"nodes: [{gpu: L4, network: 0GB/s}]", "a rate with its unit"},
      {"nodes: [{gpu: L4, host_memory: 512}]", "a size with its unit"},
      {"nodes: [{gpu: L4, gpus: 0}]", "nodes[0].gpus is '0'"},
      {"nodes: [{gpu: [L4, L4], gpus: 3}]", "which is 2"},
      {"nodes: [{gpu: L4, gpus: 1024, count: 65536, network: 1GB/s}]", "the limit of 65536 cards"},
      {"nodes: [{gpu: {memory: 8GiB}}]", "nodes[0].gpu.fp32 is missing"},
      {"nodes: [{gpu: L4, nvme: {read: 1GB/s}}]", "nodes[0].nvme.write is missing"},
      {"nodes: [{gpu: L4, hosts: ['a;b']}]", "a list of host names"},
      {"nodes: [{gpu: L4, hosts: [a], count: 2}]", "a name for each of the 2 nodes"},
      {"nodes: [{gpu: L4, hosts: [a, a], network: 1GB/s}]", "named twice"},
      {"nodes: [{gpu: L4, network: 1GB/s}, {gpu: L4, network: 1GB/s, site: b}]", "uplink is missing"},
      {"nodes: [{gpu: [L4, {threads: 1, fp32: 1GFLOPS, memory_bandwidth: 1GB/s}], host_memory: 1GB}]",
       "both CPU ranks and GPUs"},
      {"nodes: [{gpu: L4}]\nsoftware: {overlap: maybe}", "c.yaml:2: software.overlap is 'maybe'"},
  };
  for (const auto& [text, message] : cases)
    EXPECT_TRUE(refused([text = text] { parse_cluster(text, "c.yaml"); }, {message})) << text;
}

TEST(ClusterFile, TheExamplesAreRead) {
  int count = 0;
  for (const auto& entry : std::filesystem::directory_iterator("configs/clusters"))
    count += read_cluster(entry.path()).nodes.empty() ? 0 : 1;
  EXPECT_GE(count, 4);
}

}  // namespace
}  // namespace strata::planner
