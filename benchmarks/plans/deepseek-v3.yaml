# The shape of DeepSeek-V3, which its family has by default, for planning only.
model:
  config: {model_type: deepseek_v3}
data: {sequence_length: 4096}
train: {global_batch: 4096}
