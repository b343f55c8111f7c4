# What scripts/demo runs: a tiny Llama learns a page of text by heart, in seconds. Nothing is downloaded.
output: ../runs/demo

model:
  config:
    model_type: llama
    vocab_size: 257
    hidden_size: 96
    intermediate_size: 256
    num_hidden_layers: 2
    num_attention_heads: 3
    num_key_value_heads: 3
    max_position_embeddings: 256
    rms_norm_eps: 1e-5
    bos_token_id: 256
    eos_token_id: 256
  tokenizer: bytes

data:
  train: text/train.txt
  sequence_length: 128

train:
  steps: 300
  global_batch: 8

optimizer:
  lr: 5e-3
  warmup_steps: 20
