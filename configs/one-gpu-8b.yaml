# Trains every weight of Qwen3-8B on a 24 GB card, with 64 GB of RAM and 560 GiB of one NVMe drive:
# 160 GiB for offloading, and 400 GiB for four checkpoints and the model. checkpoint.keep=1 saves 180 GiB of that.
# Calculated, not measured: transfers add about 12% to a step of this batch, and 5% to half of it with 128 GB of RAM.
# Start-up prints the figures for your machine. docs/offload.md has the method.
# For your own text:  strata train configs/one-gpu-8b.yaml output=runs/mine data.train=my-text.txt
output: ../runs/one-gpu-8b

model:
  from: Qwen/Qwen3-8B

data:
  train: text/train.txt
  sequence_length: 4096

train:
  steps: 100
  global_batch: 64

optimizer:
  lr: 1e-5
  warmup_steps: 5

offload:
  nvme_paths: []  # the run folder's disk
