# LoRA of gpt-oss-20b on a 24 GB card. Its experts stay in the MXFP4 that they are published in.
# docs/quantization.md has its memory, disk and simulated speed.
# For your own text:  strata train configs/qlora-gpt-oss-20b.yaml output=runs/mine data.train=my-text.txt
output: ../runs/qlora-gpt-oss-20b

model:
  from: openai/gpt-oss-20b
  lora: true

data:
  train: text/train.txt
  sequence_length: 2048

train:
  steps: 100
  global_batch: 16

export:
  merge: false  # only the adapter; the merged model takes 78 GiB of disk in fp32
