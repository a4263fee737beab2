# Which method pays? Four-number Countdown on a tiny model, at equal generated tokens.
#   rollwise compare studies/countdown/study.yaml --out runs/countdown
# Each arm's lr is the one that the search chose; --search repeats that too.
format: 1
make_model: ../testbed.py:countdown
base:
  data: generated:countdown,count=1024
  reward: countdown
  prompts: 16
  samples: 8
  max_tokens: 24
  eval: {holdout: 512, samples: 8, temperature: 1}
  engine: {device: cpu, threads: 1}
budget: {tokens: 250000}
seeds: [0, 1, 2, 3, 4]
learning_rates: [7.5e-5, 1.5e-4, 3.0e-4]
search_beyond: 2
target: 1
points: 4
arms:
  grpo: {lr: 1.5e-4}
  grpo-16-samples: {lr: 3.0e-4, samples: 16}
  grpo-2-passes: {lr: 1.5e-4, optim.passes: 2}
  dapo: {lr: 3.0e-4, method: dapo}

  repo-recency: {lr: 1.5e-4, method: repo}
  repo-full: {lr: 3.0e-4, method: repo, replay.strategy: full}
  repo-reward: {lr: 1.5e-4, method: repo, replay.strategy: reward}
  repo-variance: {lr: 3.0e-4, method: repo, replay.strategy: variance}
  repo-random: {lr: 3.0e-4, method: repo, replay.strategy: random}
  repo-mixed: {lr: 1.5e-4, method: repo, replay.advantages: mixed}
  repo-4-replayed: {lr: 1.5e-4, method: repo, replay.samples: 4}
  repo-16-replayed: {lr: 3.0e-4, method: repo, replay.samples: 16}

  eframe: {lr: 3.0e-4, method: eframe, samples: 5}
  eframe-no-explore: {lr: 1.5e-4, method: eframe, samples: 5, explore.enabled: false}
  eframe-no-filter: {lr: 3.0e-4, method: eframe, samples: 5, filter.enabled: false}
  eframe-no-replay: {lr: 3.0e-4, method: eframe, samples: 5, rehearse.enabled: false}

  # An edge is a line. These 21 edges cost a little less than 8 chains of 3.
  tree: {lr: 3.0e-4, method: tree, graph: {delimiter: "\n", schedule: [3, 2, 2]}}
  graphpo: {lr: 1.5e-4, method: graphpo, graph: {delimiter: "\n", schedule: [3, 2, 2], state: countdown}}

  boosted: {lr: 1.5e-4, optim.norm_boost: 300}
  boosted-imitating: {lr: 1.5e-4, optim.norm_boost: 300, imitate.enabled: true}
  imitating-only: {lr: 3.0e-4, imitate.enabled: true}
