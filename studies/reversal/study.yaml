# SmolLM2-135M-Instruct reverses lists of 4 to 9 words, from Reasoning Gym. This task played no part in designing auto.
#   rollwise compare studies/reversal/study.yaml --out runs/reversal
# It has never been run, and neither has its warm start.
format: 1
make_model: ../pretrained.py:reversed_words
base:
  data: reasoning-gym:word_sequence_reversal,min_words=4,max_words=9,count=2048
  reward: reasoning-gym
  chat: {template: none}
  sampling: {stop: "\n"}
  prompts: 8
  samples: 8
  max_tokens: 28
  optim: {schedule: linear}
  eval: {data: "reasoning-gym:word_sequence_reversal,min_words=4,max_words=9,count=1200"}
  engine: {device: cpu, threads: 1}
  checkpoint: {keep: 1}
budget: {tokens: 40000}
shares: {auto-short: 0.2, auto: &third 0.33334, grpo-2-passes: *third, grpo-4-passes: *third, grpo-8-passes: *third}
seeds: [0, 1, 2]
learning_rates: [5.0e-6, 1.0e-5, 2.0e-5]
search_beyond: 1
target: 1
points: 5
both_decodings: false
arms:
  grpo: {}
  auto-short: {method: auto}
  auto: {method: auto}
  grpo-2-passes: {optim.passes: 2}
  grpo-4-passes: {optim.passes: 4}
  grpo-8-passes: {optim.passes: 8}
