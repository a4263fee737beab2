# Multiple choice on a model that already bets about as well as one can. Every hard-won success is luck.
#   rollwise compare studies/bets/study.yaml --out runs/bets
format: 1
make_model: ../beds.py:bets
base:
  data: generated:bets,count=256
  reward: exact
  prompts: 16
  samples: 8
  max_tokens: 2
  eval: {data: "generated:bets,count=1200,seed=1"}
  engine: {device: cpu, threads: 1}
budget: {tokens: 20000}
shares: {auto-unwatched: 0.2}
seeds: [0, 1, 2]
target: 1
points: 2
both_decodings: false
arms:
  grpo: {lr: &lr 3.0e-4}
  auto: {lr: *lr, method: auto}
  auto-unwatched: {lr: *lr, method: auto, review.watch: 0}
