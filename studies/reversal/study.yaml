# SmolLM2-135M-Instruct reverses lists of 4 to 9 words, from Reasoning Gym. This task played no part in designing auto.
#   rollwise compare studies/reversal/study.yaml --out runs/reversal
# An arm's lr is the best that was tried on validation problems. Arms without one search, and --search has all do so.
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
budget: {tokens: 60000}
shares: {auto: &share 0.4, grpo-2-passes: *share, grpo-4-passes: *share}
seeds: [0, 1, 2]
learning_rates: [5.0e-6, 1.0e-5, 2.0e-5, 4.0e-5]
search_beyond: 1
target: 1
points: 5
both_decodings: false
arms:
  grpo: {lr: 4.0e-5}
  auto: {lr: 2.0e-5, method: auto}
  grpo-2-passes: {optim.passes: 2}
  grpo-4-passes: {lr: 1.0e-5, optim.passes: 4}
