# Trains every weight of Llama 3.1 70B on an 80 GB card, with 512 GB of RAM and 4.7 TiB of disk: 1.3 TiB over four NVMe
# drives, and 3.4 TiB in the run folder for four checkpoints and the model.
# Calculated, not measured: this batch hides the transfers. The download needs HF_TOKEN.
# Start-up prints the figures for your machine. docs/offload.md has the method.
# For your own text:  strata train configs/one-gpu-70b.yaml output=runs/mine data.train=my-text.txt
output: ../runs/one-gpu-70b

model:
  from: meta-llama/Llama-3.1-70B

data:
  train: text/train.txt
  sequence_length: 4096

train:
  steps: 100
  global_batch: 128

optimizer:
  lr: 1e-5
  warmup_steps: 5

offload:
  nvme_paths: [/mnt/nvme0, /mnt/nvme1, /mnt/nvme2, /mnt/nvme3]
