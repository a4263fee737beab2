checkpoint.keep: 1
engine.device: cpu
eval.holdout: 2
log.samples: 2
lr: 0.001
max_tokens: 3
mixture:
  more:
    data: more.jsonl
    weight: 3
  sums: rows.jsonl
model: start
prompts: 4
reward: own.py:reward
