# EFRame's published set-up for pictures (arXiv 2506.22200). It needs large GPUs, and has never been run here.
method: eframe
model: Qwen/Qwen2.5-VL-7B-Instruct
data: hiyouga/geometry3k
dataset: {max_prompt_tokens: 2048, overlong: drop}
system: Please reason step by step, and put your final answer within \boxed{}.
prompts: 512
samples: 5
max_tokens: 2048
lr: 1.0e-6
optim: {mini_batches: 4}
loss: {clip_low: 0.2, clip_high: 0.2, dual_clip: 3, kl: 0.01}
explore: {samples: 20, temperature: 1.2}
rehearse: {every: 5, capacity: 5120}
eval: {data: hiyouga/geometry3k, split: test}
