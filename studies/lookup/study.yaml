# A second generated task, in which a tiny agent must learn to search.
#   rollwise compare studies/lookup/study.yaml --out runs/lookup
format: 1
make_model: ../testbed.py:lookup
base:
  data: generated:lookup,count=600
  reward: exact
  search: {corpus: "generated:lookup", instruction: "{question}"}
  max_tokens: 16
  eval: {holdout: 128, samples: 8, temperature: 1}
  engine: {device: cpu, threads: 1}
budget: {tokens: 6000}
seeds: [0, 1, 2, 3, 4]
learning_rates: [2.5e-4, 5.0e-4, 1.0e-3]
search_beyond: 1
target: 1
points: 4
arms:
  grpo: {lr: 1.0e-3}
  auto: {lr: 1.0e-3, method: auto}
