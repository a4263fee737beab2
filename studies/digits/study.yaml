# SmolLM2-135M-Instruct sorts 5 to 14 digits, after a warm start on mostly short rows.
#   rollwise compare studies/digits/study.yaml --out runs/digits
# An arm's lr is the best that was tried on validation problems. Arms without one search, and --search has all do so.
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
budget: {tokens: 60000}
shares: {auto: &fifth 0.2, auto-untuned: *fifth, grpo-2-passes: *fifth, grpo-4-passes: *fifth, grpo-8-passes: *fifth}
seeds: [0, 1, 2]
learning_rates: [5.0e-6, 1.0e-5, 2.0e-5, 4.0e-5]
search_beyond: 1
target: 1
points: 5
both_decodings: false
arms:
  grpo: {lr: 2.0e-5}
  auto: {lr: 4.0e-5, method: auto}
  auto-untuned: {method: auto, lr: null}
  grpo-2-passes: {optim.passes: 2}
  grpo-4-passes: {lr: 1.0e-5, optim.passes: 4}
  grpo-8-passes: {optim.passes: 8}
