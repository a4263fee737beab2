# SmolLM2-135M-Instruct adds 8 to 10 digits in worked steps of 42 to 54 tokens. Only the last result is judged.
#   rollwise compare studies/checksums/study.yaml --out runs/checksums
# An arm's lr is the best that was tried on validation problems. Arms without one search, and --search has all do so.
format: 1
make_model: ../pretrained.py:worked_checksums
base:
  data: generated:checksums,count=2048
  reward: checksums
  chat: {template: none}
  sampling: {stop: "\n"}
  prompts: 4
  samples: 8
  max_tokens: 58
  optim: {schedule: linear}
  eval: {data: "generated:checksums,count=1200,seed=1"}
  engine: {device: cpu, threads: 1}
  checkpoint: {keep: 1}
budget: {tokens: 100000}
shares: {auto: &fifth 0.2, grpo-2-passes: *fifth, grpo-4-passes: *fifth}
seeds: [0, 1, 2]
learning_rates: [5.0e-6, 1.0e-5, 2.0e-5, 4.0e-5]
search_beyond: 1
target: 1
points: 5
both_decodings: false
arms:
  grpo: {lr: 1.0e-5}
  auto: {lr: 4.0e-5, method: auto}
  grpo-2-passes: {lr: 1.0e-5, optim.passes: 2}
  grpo-4-passes: {optim.passes: 4}
