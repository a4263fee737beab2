format: 1
seed: 0
prompts: 4
samples: 8
max_tokens: 3
model: /example/tmpehwicq41/stored/start
data: /example/tmpehwicq41/stored/rows.jsonl
out: null
method: repo
reward:
- /example/tmpehwicq41/stored/own.py:reward
steps: null
lr: 0.001
system: null
checkpoint_every: null
sampling:
  temperature: 1.0
  top_p: 1.0
  top_k: null
  stop_tokens: []
optim:
  schedule: constant
  warmup: 0
  mini_batches: 1
  passes: 1
  norm_boost: 1
  betas:
  - 0.9
  - 0.999
  weight_decay: 0
  max_grad_norm: 1
engine:
  device: cpu
  dtype: auto
  kernels: auto
  cache_gb: null
  max_rows: 256
  batch_tokens: null
  checkpointing: auto
  shard: false
  flat: false
  threads: null
  trust_remote_code: false
credit:
  rule: standard
  average: sequence
resample:
  enabled: false
  limit: 4
replay:
  enabled: true
  strategy: recency
  samples: null
  capacity: null
  advantages: split
  start_epoch: 1
  max_gb: 2
explore:
  enabled: false
  samples: null
  temperature: 1.2
filter:
  enabled: false
  rule: paper
rehearse:
  enabled: false
  every: 5
  capacity: null
  limit: null
  max_gb: 2
imitate:
  enabled: false
  answers: null
  capacity: 16
  max_gb: 2
entropy:
  target: null
  temperatures:
  - 0.5
  - 1.5
  max_volume: 4
  gain: 5
graph:
  enabled: false
  schedule: null
  edge_tokens: null
  delimiter: null
  state: path
  embedder: sentence-transformers/all-MiniLM-L6-v2
  threshold: 0.98
  summariser: null
  summary_prompt: 'State in one short sentence where this unfinished solution has
    got to.


    {path}'
  summary_tokens: 48
  pooling: 0.7
  efficiency: 0.1
  value: leaves
  normalise: true
agent:
  tools: []
  environment: null
  stop: null
  turns: 4
  observation_tokens: 500
  timeout: 30
  concurrency: 16
search:
  corpus: null
  url: null
  top_k: 3
  batch: 64
  retries: 3
  instruction: 'Answer the question. You may reason between <think> and </think>.
    To look something up, write <search> your query </search>, and passages will follow
    between <information> and </information>. End with a short answer between <answer>
    and </answer>.

    Question: {question}'
dataset:
  config: null
  split: null
  prompt: null
  answer: null
  template: null
  pictures: null
  max_pixels: 40000000
  encoding: null
  max_row_chars: 1000000
  max_prompt_tokens: null
  overlong: error
chat:
  args: {}
  template: null
vision:
  shrink_to: null
  args: {}
  frozen: false
rewards:
  weights: []
  correct_by: null
  threshold: 1.0
  truncated: score
  overlong: 0.0
  timeout: null
  concurrency: null
  failure_share: 0.5
  patience: 3
  workers: 2
  worker_seconds: 5.0
  worker_gb: 1.0
eval:
  data: null
  benchmark_dir: null
  split: null
  holdout: 2.0
  seed: 0
  limit: null
  every: null
  points: 10
  half: test
  samples: 1
  temperature: 0
  max_tokens: null
loss:
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  kl: 0
  mismatch_cap: 2
lora:
  rank: 0
  alpha: 32
  modules: null
stop:
  epochs: null
  tokens: 150
  compute: null
  minutes: null
order:
  shuffle: true
  revisit: null
  visits: 3
checkpoint:
  minutes: 15
  keep: 1
log:
  to: []
  samples: 2
  quiet: false
vllm:
  urls: []
  command: null
  folder: null
  concurrency: 256
  timeout: 600
  retries: 3
  sleep: false
  ahead: false
  nccl: false
