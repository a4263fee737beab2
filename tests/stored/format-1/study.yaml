arms:
  grpo: {}
  repo:
    method: repo
base:
  checkpoint.keep: 1
  data: rows.jsonl
  engine.device: cpu
  eval.holdout: 2
  log.samples: 2
  lr: 0.001
  max_tokens: 3
  model: start
  prompts: 4
  reward: own.py:reward
budget:
  tokens: 150
seeds:
- 0
