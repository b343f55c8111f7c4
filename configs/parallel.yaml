# Four ranks on any CPU: a pipeline of two stages, each of two replicas that shard their state.
#   mpirun -np 4 --oversubscribe --bind-to none strata train configs/parallel.yaml
output: ../runs/parallel
device: cpu

model:
  config: {model_type: gpt2, n_embd: 64, n_head: 4, n_layer: 4, n_positions: 128}
  tokenizer: bytes

data:
  train: text/train.txt
  eval: text/held-out.txt
  sequence_length: 128

train:
  steps: 40
  global_batch: 16

optimizer:
  lr: 3e-3

parallel:
  pipeline: 2
  zero: 3
