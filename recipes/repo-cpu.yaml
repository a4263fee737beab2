# RePO on the demo's word problems, for two cores. Each prompt comes back once, two steps later.
method: repo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: generated:stories
chat: {template: none}
reward: calculator
sampling: {stop: ["\n", "="]}  # or the model writes on to the limit, and a cut-off answer earns nothing
prompts: 8
max_tokens: 16
lr: 3.0e-5
steps: 12
optim: {schedule: linear}
eval: {data: "generated:stories,count=128"}
samples: 8
order: {revisit: 2, visits: 2}
