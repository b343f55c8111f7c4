# Trains every weight of Qwen3-32B on a 48 GB card, with 256 GB of RAM and 2.0 TiB of disk: 460 GiB over two NVMe
# drives, and 1.55 TiB in the run folder for four checkpoints and the model.
# Calculated, not measured: this batch hides the transfers.
# Start-up prints the figures for your machine. docs/offload.md has the method.
# For your own text:  strata train configs/one-gpu-32b.yaml output=runs/mine data.train=my-text.txt
output: ../runs/one-gpu-32b

model:
  from: Qwen/Qwen3-32B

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
  nvme_paths: [/mnt/nvme0, /mnt/nvme1]
