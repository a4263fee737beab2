# Does auto carry over to a real model? Short word problems from MAWPS (Koncel-Kedziorski and others).
#   rollwise compare studies/mawps/study.yaml --out runs/mawps      # in a folder with mawps.jsonl
# Both arms take one learning rate, without a search.
format: 1
base:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: mawps.jsonl
  dataset: {max_prompt_tokens: 48, overlong: drop}
  system: Answer with one short equation.
  prompts: 6
  samples: 8
  max_tokens: 16
  lr: 5.0e-5
  eval: {holdout: 200, samples: 8, temperature: 1}  # of which about 23 are short enough and in the test half
  engine: {device: cpu, threads: 1}
budget: {tokens: 10000}
seeds: [0, 1, 2]
target: 1
points: 2
arms:
  grpo: {}
  auto: {method: auto}
