# A vision model learns where things are in a picture, on two cores.
method: eframe
model: HuggingFaceTB/SmolVLM-256M-Instruct
data: generated:shapes,count=112
reward: exact
vision:
  frozen: true
  args: {do_image_splitting: false}  # one tile of 64 tokens, not 17
prompts: 6
samples: 5
explore: {samples: 10}
max_tokens: 5
lr: 2.0e-5
steps: 20
eval: {holdout: 64}
