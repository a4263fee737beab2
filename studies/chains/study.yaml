# Paths through a maze. They differ in length and meet on the same squares, and at first far targets are never reached.
#   rollwise compare studies/chains/study.yaml --out runs/chains --arms auto
# auto takes GRPO's lr, which --arms grpo --search finds. Arms without one search.
format: 1
make_model: ../beds.py:chains
base:
  data: generated:maze,count=4896
  reward: maze
  prompts: 32
  samples: 8
  max_tokens: 30
  eval: {holdout: 800}
  engine: {device: cpu, threads: 1}
budget: {tokens: 1500000}
shares: {auto-short: 0.33, adaptive-only: 0.33, review-only: 0.33}
seeds: [0, 1, 2, 3, 4]
learning_rates: [1.5e-4, 3.0e-4, 6.0e-4]
search_beyond: 1
target: 1
points: 20
arms:
  grpo: {lr: &lr 3.0e-4}
  auto: {lr: *lr, method: auto}
  auto-short: {lr: *lr, method: auto}
  adaptive-only: {lr: *lr, adaptive.enabled: true}
  review-only: {lr: *lr, review.enabled: true}

  grpo-2-passes: {optim.passes: 2}
  grpo-4-passes: {optim.passes: 4}
  repo: {lr: *lr, method: repo, order.revisit: 8}
  grpo-revisiting: {order.revisit: 8}
  eframe: {method: eframe, samples: 5}
  eframe-no-explore: {method: eframe, samples: 5, explore.enabled: false}
  # summary.json has graphpo with a fourth layer of only children, most of which went untrained.
  tree: {method: tree, graph: {delimiter: "\n", schedule: [3, 2, 2]}}
  graphpo: {method: graphpo, graph: {delimiter: "\n", schedule: [3, 2, 2], state: maze}}
