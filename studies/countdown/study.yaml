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
  grpo: {}
  grpo-16-samples: {samples: 16}
  grpo-2-passes: {optim.passes: 2}
  dapo: {method: dapo}

  repo-recency: {method: repo}
  repo-full: {method: repo, replay.strategy: full}
  repo-reward: {method: repo, replay.strategy: reward}
  repo-variance: {method: repo, replay.strategy: variance}
  repo-random: {method: repo, replay.strategy: random}
  repo-mixed: {method: repo, replay.advantages: mixed}
  repo-4-replayed: {method: repo, replay.samples: 4}
  repo-16-replayed: {method: repo, replay.samples: 16}

  eframe: {method: eframe, samples: 5}
  eframe-no-explore: {method: eframe, samples: 5, explore.enabled: false}
  eframe-no-filter: {method: eframe, samples: 5, filter.enabled: false}
  eframe-no-replay: {method: eframe, samples: 5, rehearse.enabled: false}

  # An edge is a line. These 21 edges cost a little less than 8 chains of 3.
  tree: {method: tree, graph: {delimiter: "\n", schedule: [3, 2, 2]}}
  graphpo: {method: graphpo, graph: {delimiter: "\n", schedule: [3, 2, 2], state: countdown}}

  # Developed on seeds 100 and 101, and on the validation half.
  auto: {method: auto}
  auto-no-imitation: {method: auto, imitate.enabled: false}
  auto-no-boost: {method: auto, optim.norm_boost: 1}
