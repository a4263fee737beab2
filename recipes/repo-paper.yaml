# RePO's published set-up (arXiv 2506.09340). It needs a large GPU, and has never been run here.
# The paper trains on 1,024 of the rows; order.revisit takes 1,024 at random through three epochs.
method: repo
model: Qwen/Qwen2.5-Math-1.5B
data: zwhe99/DeepMath-103K
dataset: {prompt: question, answer: final_answer, max_prompt_tokens: 512, overlong: drop}
system: Please reason step by step, and put your final answer within \boxed{}.
prompts: 4
samples: 8
max_tokens: 1024
steps: 768
order: {revisit: 256, visits: 3}
lr: 1.0e-6
optim: {schedule: cosine, warmup: 0.1}
replay:
  strategy: recency  # for instruct models, the paper takes reward
  samples: 8
  capacity: 16
  start_epoch: 3
