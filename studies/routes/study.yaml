# A task whose routes differ in length: what does GraphPO's efficiency do?
#   rollwise compare studies/routes/study.yaml --out runs/routes
format: 1
make_model: ../testbed.py:routes
base:
  data: generated:routes,largest=20
  reward: routes
  prompts: 8
  samples: 8
  max_tokens: 96
  eval: {holdout: 64, samples: 8, temperature: 1}
  engine: {device: cpu, threads: 1}
budget: {tokens: 40000}
seeds: [0, 1, 2, 3, 4]
learning_rates: [1.5e-4, 3.0e-4, 6.0e-4]
search_beyond: 1
target: 1
points: 2
arms:
  grpo: {lr: 1.5e-4}
  graphpo: {lr: 3.0e-4, method: graphpo, graph: {state: routes, delimiter: "\n", schedule: [2, 2, 2, 1]}}
  graphpo-no-efficiency: {lr: 1.5e-4, method: graphpo, graph: {state: routes, delimiter: "\n", schedule: [2, 2, 2, 1], efficiency: 0}}
