# QLoRA of Qwen3-8B on a 24 GB card.
# docs/quantization.md has its memory, disk and simulated speed.
# For your own text:  strata train configs/qlora-8b.yaml output=runs/mine data.train=my-text.txt
output: ../runs/qlora-8b

model:
  from: Qwen/Qwen3-8B
  lora: true
  quantize: nf4

data:
  train: text/train.txt
  sequence_length: 2048

train:
  steps: 100
  global_batch: 16

export:
  merge: false  # only the adapter; the merged model takes 31 GiB of disk in fp32
