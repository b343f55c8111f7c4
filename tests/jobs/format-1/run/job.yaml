output: /tmp/format-1/run
seed: 0
device: cpu
threads: 1
deterministic: false

model:
  from: /tmp/format-1/base

data:
  train: [{path: /tmp/format-1/a.jsonl, weight: 3.0}, {path: /tmp/format-1/b.txt, weight: 1.0}]
  eval_fraction: 0.0
  sequence_length: 16
  shuffle: true
  packing: true
  columns: {}
  roles: {}
  template_variables: {}
  assistant_turns: all

train:
  tokens: 6000
  global_batch: 32
  micro_batch: 32
  precision: fp32
  eval_every: 0
  trace_steps: 0
  stop_after: 5
  time_limit: off

optimizer:
  lr: 0.0003
  betas: [0.9, 0.95]
  eps: 1.0e-08
  weight_decay: 0.1
  clip_norm: 1.0
  schedule: cosine
  warmup_steps: 2
  min_lr: 0.0
  state: fp32

parallel:
  data: 1
  tensor: 1
  pipeline: 1
  zero: 0
  shard_group: 1
  sequence: false
  schedule: 1f1b
  virtual_stages: 1
  wave: 1

offload:
  parameters: device
  gradients: device
  optimizer: device
  activations: device
  recompute: none
  nvme_paths: []
  gradient_dtype: fp32

memory:
  host: 24681188KiB

checkpoint:
  every: 2
  keep: 0
  allow_changes: []
  memory_every: 0
  local_every: 0

recovery:
  timeout: 600s
  max_skipped_steps: 10
  spike_factor: 0.0
  compare_every: 10m

export:
  at_end: true
  dtype: fp32
  merge: true
