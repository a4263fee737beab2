"""The teacher of `study.yaml`: a larger tiny Llama that is taught rows of every length, and no held-out one.

python studies/distill/teacher.py runs/sorting-teacher
"""

import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import transformers
from beds import HELD_OUT, LONGEST_ROW, greedy_accuracy, is_exact
from testbed import teach, tokenizer

from rollwise.data.generated import generate, sorting
from rollwise.data.sets import split_problems

STEPS = 500
BATCH = 32

torch.set_num_threads(1)  # the weights depend on the number of threads
folder = sys.argv[1]
_, held_out = split_problems(generate("sorting,count=4896"), HELD_OUT, seed=0)
barred = {problem.prompt for problem in held_out}
rng = random.Random(1)
examples = (sorting.problem(rng) for _ in range(STEPS * BATCH))
texts = [f"{each.prompt}<go>{each.answer}<end>" for each in examples if each.prompt not in barred]
words = tokenizer(sorting.LETTERS, r"\S")
teach(words, texts, folder, STEPS, layers=3, width=96, batch=BATCH, lr=2e-3)

model = transformers.AutoModelForCausalLM.from_pretrained(folder)
accuracy = greedy_accuracy(model, words, held_out, is_exact, LONGEST_ROW + 2)
print(f"{model.num_parameters():,} weights, and {accuracy:.1%} greedy accuracy on all held-out problems.")
