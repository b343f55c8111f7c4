output: run
device: cpu
threads: 1
model:
  from: base
data:
  train: [{path: a.jsonl, weight: 3}, {path: b.txt, weight: 1}]
train: {tokens: 6000, precision: fp32}
