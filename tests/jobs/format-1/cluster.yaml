version: 1
nodes:
  - count: 1
    hosts: [vm]
    gpus: 1
    gpu: {name: "CPU, 1 thread, AVX2",
          threads: 1, memory_bandwidth: 2.489GB/s, launch: 5.634us,
          fp32: 4.222GFLOP/s, fp32_attention: 3.626GFLOP/s}
    host_memory: 24102MiB
    host_bandwidth: 2.489GB/s
    cores: 2
    nvme: {read: 1.269GB/s, write: 541.2MB/s, size: 70GiB}
