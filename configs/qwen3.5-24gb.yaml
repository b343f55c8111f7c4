# Fine-tunes Qwen3.5-4B with LoRA on a 24 GB card, and exports its whole folder, vision tower included.
# With model.lora=false it trains every weight, which takes 64 GB of RAM too. Both are planned, not measured.
# The merged model takes 4 bytes a parameter of disk; export.merge=false writes only the adapter.
# For your own conversations:
#   strata train configs/qwen3.5-24gb.yaml output=runs/mine data.train=chat.jsonl
output: ../runs/qwen3.5-24gb

model:
  from: Qwen/Qwen3.5-4B
  lora: true

data:
  train: chat/train.jsonl

train:
  epochs: 3
