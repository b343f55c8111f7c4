# Pre-trains a mixture of experts with the shape of Qwen3-30B-A3B on a cluster. It is planned, not measured.
# The planner chooses how many replicas divide the experts, with the rest of the layout:
#   strata plan configs/pretrain-moe.yaml --cluster configs/clusters/h100-64.yaml
# The text beside this file only stands in for a corpus. For a real one:
#   sbatch examples/slurm.sh configs/pretrain-moe.yaml output=runs/mine 'data.train=corpus/*.jsonl'
output: ../runs/pretrain-moe

model:
  config:
    model_type: qwen3_moe
    vocab_size: 151936
    hidden_size: 2048
    num_hidden_layers: 48
    num_attention_heads: 32
    num_key_value_heads: 4
    head_dim: 128
    num_experts: 128
    num_experts_per_tok: 8
    moe_intermediate_size: 768
    norm_topk_prob: true
  tokenizer: Qwen/Qwen3-30B-A3B

data:
  train: text/train.txt
  sequence_length: 4096

train:
  tokens: 1e11
  global_batch: 1024

optimizer:
  lr: 3e-4
  schedule: wsd
  warmup_steps: 1000
