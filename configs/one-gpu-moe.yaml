# Fine-tunes Qwen3-30B-A3B with LoRA on a 24 GB card, with 128 GB of RAM. Most experts stay there, and come to the card layer by layer.
# With model.lora=false it trains every weight, which takes 1.9 TiB of disk too. Both are planned, not measured:
# docs/planner.md has the simulated rates.
# For your own text:  strata train configs/one-gpu-moe.yaml output=runs/mine data.train=my-text.txt
output: ../runs/one-gpu-moe

model:
  from: Qwen/Qwen3-30B-A3B
  lora: true

data:
  train: text/train.txt
  sequence_length: 4096

train:
  steps: 100
  global_batch: 16
