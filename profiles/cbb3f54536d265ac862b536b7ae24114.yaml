version: 1
nodes:
  - count: 1
    hosts: [vm]
    gpus: 1
    gpu: {name: "CPU, 1 thread, AVX-512 with bf16",
          threads: 1, memory_bandwidth: 56.72GB/s, launch: 0.136us,
          bf16: 448.6GFLOP/s, bf16_attention: 287.9GFLOP/s, fp32: 219.7GFLOP/s, fp32_attention: 164.7GFLOP/s}
    host_memory: 24102MiB
    host_bandwidth: 56.72GB/s
    cores: 2
    nvme: {read: 7.641GB/s, write: 7.82GB/s}
