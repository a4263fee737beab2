# A teacher against GRPO on the sorting bed, at equal compute and at about equal generated tokens.
#   python studies/distill/teacher.py runs/sorting-teacher
#   rollwise compare studies/distill/study.yaml --out runs/distill
format: 1
make_model: ../beds.py:rows
base:
  data: generated:sorting,count=4896
  reward: exact
  prompts: 16
  samples: 8
  max_tokens: 16
  eval: {holdout: 800}
  engine: {device: cpu, threads: 1, kernels: fused}
budget: {compute: 80000}
shares: {grpo-short: 0.2}  # about as many generated tokens as distill
seeds: [0, 1, 2]
learning_rates: [1.5e-4, 4.5e-4]
search_beyond: 3
target: 1
points: 1
arms:
  grpo: {}
  grpo-short: {}
  distill: {method: distill, distill.teacher: &teacher runs/sorting-teacher}
  distill-1-sample: {method: distill, distill.teacher: *teacher, samples: 1}
  grpo-and-teacher: {distill.enabled: true, distill.teacher: *teacher}
