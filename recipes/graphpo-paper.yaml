# GraphPO's published set-up (arXiv 2606.18954). It needs large GPUs, and has never been run here.
method: graphpo
model: Qwen/Qwen2.5-Math-7B
data: open-r1/DAPO-Math-17k-Processed  # a copy of DAPO-Math, our choice
dataset: {config: all, overlong: drop}
system: Please reason step by step, and put your final answer within \boxed{}.
prompts: 512
max_tokens: 3072  # our choice, within this model's context of 4,096
lr: 1.0e-6
graph:
  schedule: [2, 5, 4, 2, 2]
  edge_tokens: 512  # the paper uses 512 to 2,048
  state: summary
  embedder: Salesforce/SFR-Embedding-2_R
  threshold: 0.92
  pooling: 0.7
  efficiency: 0.1  # unpublished; our choice
