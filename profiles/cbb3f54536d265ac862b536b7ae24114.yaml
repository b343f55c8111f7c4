version: 1
nodes:
  - count: 1
    hosts: [vm]
    gpus: 1
    gpu: {name: "CPU, 1 thread, AVX-512 with bf16",
          threads: 1, memory_bandwidth: 53.22GB/s, launch: 0.1572us,
          bf16: 376.5GFLOP/s, bf16_attention: 250.3GFLOP/s, fp32: 178.2GFLOP/s, fp32_attention: 137.8GFLOP/s}
    host_memory: 24102MiB
    host_bandwidth: 53.22GB/s
    cores: 2
    nvme: {read: 6.606GB/s, write: 7.329GB/s}
