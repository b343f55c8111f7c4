# Fine-tunes Gemma 4 E2B with LoRA on a 24 GB card, and exports its whole folder, vision and audio towers included.
# With model.lora=false it trains every weight, which takes 64 GB of RAM too. Both are planned, not measured.
# The merged model takes 4 bytes a parameter of disk; export.merge=false writes only the adapter.
# For your own conversations:
#   strata train configs/gemma4-24gb.yaml output=runs/mine data.train=chat.jsonl
output: ../runs/gemma4-24gb

model:
  from: google/gemma-4-E2B-it
  lora: true

data:
  train: chat/train.jsonl

train:
  epochs: 3
