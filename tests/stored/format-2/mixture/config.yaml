format: 2
method: grpo
seed: 0
prompts: 4
samples: 8
max_tokens: 3
model: /tmp/tmpp1kr7tdc/stored/start
data: null
out: /tmp/tmpp1kr7tdc/stored/mixture
reward:
- /tmp/tmpp1kr7tdc/stored/own.py:reward
steps: 3
lr: 0.001
system: null
checkpoint_every: null
callbacks: []
algorithm: {}
sampling:
  stop: []
  temperature: 1.0
  top_p: 1.0
  top_k: null
  overlap_scoring: false
  stop_tokens: []
loss:
  ratio: token
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  kl: 0
  router_aux: null
  mismatch_cap: 2
optim:
  schedule: constant
  warmup: 0
  warmup_steps: 0
  mini_batches: 1
  passes: 1
  norm_boost: 1
  betas:
  - 0.9
  - 0.999
  weight_decay: 0
  max_grad_norm: 1
  state: float32
engine:
  device: cpu
  dtype: auto
  kernels: auto
  cache_gb: null
  max_rows: 256
  batch_tokens: null
  checkpointing: auto
  shard: false
  shard_size: null
  flat: false
  largest_gap: null
  threads: null
  trust_remote_code: false
credit:
  rule: standard
  average: sequence
resample:
  enabled: false
  limit: 4
replay:
  enabled: false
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
adaptive:
  enabled: false
  breadth: 2
review:
  enabled: false
  rate: 20
  answers: null
  updates: 4
  backoff: true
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
  factory: null
  dialogue: null
  openenv: null
  branch: replay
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
sandbox:
  url: null
  unconfined: false
  seconds: 6
  memory_gb: 2
  output_mb: 16
  workers: null
mixture:
  more:
    data: /tmp/tmpp1kr7tdc/stored/more.jsonl
    weight: 3.0
  sums:
    data: /tmp/tmpp1kr7tdc/stored/rows.jsonl
    weight: 1
dataset:
  config: null
  split: null
  prompt: null
  answer: null
  completion: null
  ignore: []
  gold_is: null
  gold_lists: null
  template: null
  pictures: null
  databases: null
  max_pixels: 40000000
  encoding: null
  max_row_chars: 1000000
  max_prompt_tokens: null
  overlong: error
chat:
  args: {}
  template: null
  date: '2026-12-31'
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
  with_prompt: false
  timeout: null
  concurrency: null
  retries: 3
  failed: auto
  failure_share: 0.5
  patience: 3
  workers: 2
  worker_seconds: 5.0
  worker_gb: 1.0
eval:
  data: null
  benchmark_dir: null
  split: null
  template: null
  holdout: 2.0
  by_wording: false
  seed: 0
  limit: null
  every: null
  points: null
  half: null
  samples: 1
  temperature: 0
  max_tokens: null
  protocol: {}
controls:
  examples: 4
  max_tokens: null
  samples: 8
  enabled: false
lora:
  rank: 0
  alpha: 32
  modules: null
  tokens: null
  four_bit: false
  start: null
stop:
  epochs: null
  tokens: null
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
hub:
  repo: null
  private: true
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
