# GraphPO on the demo's word problems, for two cores. Answers are short, so it branches early.
method: graphpo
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
graph: {schedule: [3, 2, 2], edge_tokens: 3}
