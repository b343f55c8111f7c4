# The GPU benchmark. tools.sh supplies data.train, rows of random token ids, and output.
device: cuda

model:
  config: ../models/qwen2.5-1.5b.json

data:
  sequence_length: 2048
  shuffle: false

train:
  steps: 6
  global_batch: 64
  precision: bf16

checkpoint:
  every: 0

export:
  at_end: false
