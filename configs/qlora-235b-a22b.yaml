# QLoRA of Qwen3-235B-A22B on a 24 GB card, with adapters on attention.
# docs/quantization.md has its memory, disk and simulated speed.
# For your own text:  strata train configs/qlora-235b-a22b.yaml output=runs/mine data.train=my-text.txt
output: ../runs/qlora-235b-a22b

model:
  from: Qwen/Qwen3-235B-A22B
  lora: {experts: false}
  quantize: nf4

data:
  train: text/train.txt
  sequence_length: 2048

train:
  steps: 100
  global_batch: 16

export:
  merge: false  # only the adapter; the merged model takes 876 GiB of disk in fp32
