# QLoRA of Llama 3.1 70B on a 24 GB card. The download needs HF_TOKEN.
# docs/quantization.md has its memory, disk and simulated speed.
# For your own text:  strata train configs/qlora-70b.yaml output=runs/mine data.train=my-text.txt
output: ../runs/qlora-70b

model:
  from: meta-llama/Llama-3.1-70B
  lora: true
  quantize: nf4

data:
  train: text/train.txt
  sequence_length: 2048

train:
  steps: 100
  global_batch: 16

export:
  merge: false  # only the adapter; the merged model takes 263 GiB of disk in fp32
