# SmolLM2-135M-Instruct sorts 5 to 14 digits, after a warm start on mostly short rows.
#   rollwise compare studies/digits/study.yaml --out runs/digits
# An arm's lr is the best on validation problems. Arms without one search, and --search has all do so.
format: 1
make_model: ../pretrained.py:sorted_digits
base:
  data: generated:digits,count=2048
  reward: exact
  chat: {template: none}
  sampling: {stop: "\n"}
  prompts: 8
  samples: 8
  max_tokens: 18
  optim: {schedule: linear}
  eval: {data: "generated:digits,count=1200,seed=1"}
  engine: {device: cpu, threads: 1}
  checkpoint: {keep: 1}
budget: {tokens: 30000}
shares: {auto-short: 0.2, auto: &third 0.33334, grpo-2-passes: *third, grpo-4-passes: *third, grpo-8-passes: *third}
seeds: [0, 1, 2]
learning_rates: [5.0e-6, 1.0e-5, 2.0e-5]
search_beyond: 1
target: 1
points: 5
both_decodings: false
arms:
  grpo: {lr: 1.0e-5}
  auto-short: {lr: 2.0e-5, method: auto}
  auto: {method: auto}
  grpo-2-passes: {optim.passes: 2}
  grpo-4-passes: {optim.passes: 4}
  grpo-8-passes: {optim.passes: 8}
