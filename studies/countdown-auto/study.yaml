# Countdown on a model that was taught to the end, with 512 problems to train on. Review alone does harm here.
#   rollwise compare studies/countdown-auto/study.yaml --out runs/countdown-auto
# The rate is the one that ../countdown/study.yaml found for GRPO.
format: 1
make_model: ../testbed.py:countdown
base:
  data: generated:countdown,count=1712
  reward: countdown
  prompts: 16
  samples: 8
  max_tokens: 24
  eval: {holdout: 1200}
  engine: {device: cpu, threads: 1}
budget: {tokens: 250000}
shares: {auto-unwatched: 0.2}
seeds: [0, 1, 2]
target: 1
points: 2
both_decodings: false
arms:
  grpo: {lr: &lr 1.5e-4}
  auto: {lr: *lr, method: auto}
  auto-unwatched: {lr: *lr, method: auto, review.watch: 0}
