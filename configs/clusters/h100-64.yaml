# 8 nodes of 8 H100s, with a port of 400 Gbit/s for each card.
version: 1
nodes:
  - {count: 8, gpu: H100-80GB, gpus: 8, host_memory: 2TiB, network: 3200Gbit/s}
