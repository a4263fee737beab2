"""Tiny Llamas with something left to learn. Each is taught mostly easy problems, and only until it solves some."""

import random

import torch
import transformers
from testbed import teach, tokenizer

from rollwise.data.generated import generate, maze, sorting, sums
from rollwise.data.sets import split_problems

DIGITS = 8
MOVES = 10
LONGEST_ROW = 14
HELD_OUT = 800
EXAMPLES = 60_000


def addition(folder):
    """Most examples have few digits, so the long sums are left to learn."""

    def example(rng):
        problem = sums.of_length(rng, mostly_short(rng, 1, DIGITS), DIGITS)
        return problem.prompt, problem.answer

    problems = generate(f"sums,count=4896,width={DIGITS}")
    warm_start(folder, tokenizer([*"+0123456789"], r"\S"), example, problems, is_exact, DIGITS + 2, 0.25)


def chains(folder):
    """Most examples have a near target, and one move in five goes anywhere."""
    squares = list(maze.NEIGHBOURS)
    distances = {target: distances_to(target) for target in squares}

    def example(rng):
        target = rng.choice(squares)
        distance = distances[target]
        length = mostly_short(rng, 1, max(distance.values()))
        walk = [rng.choice([square for square in squares if distance[square] == length])]
        while (at := walk[-1]) != target:
            nearer = [square for square in maze.NEIGHBOURS[at] if distance[square] < distance[at]]
            walk.append(rng.choice(maze.NEIGHBOURS[at] if rng.random() < 0.2 else nearer))
        return maze.between(walk[0], target).prompt, "\n".join(walk[1:])

    words = tokenizer(["from", "to", "\n", *maze.FILES, *"0123456789"], r"from|to|[\s\S]")
    warm_start(folder, words, example, generate("maze,count=4896"), maze.reward, 3 * MOVES, 0.3, batch=64)


def rows(folder):
    """Most examples have few letters to sort."""

    def example(rng):
        problem = sorting.of_length(rng, mostly_short(rng, 2, LONGEST_ROW))
        return problem.prompt, problem.answer

    words = tokenizer(sorting.LETTERS, r"\S")
    warm_start(folder, words, example, generate("sorting,count=4896"), is_exact, LONGEST_ROW + 2, 0.3)


def bets(folder):
    """Unlike the others it is taught to the end, on problems that it sees once each."""
    torch.set_num_threads(1)
    texts = [f"{problem.prompt}<go>{problem.answer}<end>" for problem in generate("bets,count=12800,seed=2")]
    teach(tokenizer([*"ABCD0123456789"], r"\S"), texts, folder, 400)


def mostly_short(rng, shortest, longest):
    """A length n, with a weight of 0.45 ** n."""
    lengths = range(shortest, longest + 1)
    return rng.choices(lengths, [0.45**n for n in lengths])[0]


def is_exact(problem, text):
    return text == problem.answer


def distances_to(target):
    distances = {target: 0}
    for square in (queue := [target]):
        for neighbour in maze.NEIGHBOURS[square]:
            if neighbour not in distances:
                distances[neighbour] = distances[square] + 1
                queue.append(neighbour)
    return distances


def warm_start(folder, words, example, problems, is_solved, max_tokens, enough, batch=128):
    """Imitate examples until greedy accuracy on training problems is `enough`. None is a held-out problem."""
    torch.set_num_threads(1)  # the weights depend on the number of threads
    rng = random.Random(0)
    training, held_out = split_problems(problems, HELD_OUT, seed=0)
    barred = {problem.prompt for problem in held_out}
    checked = rng.sample(training, 400)
    examples = (example(rng) for _ in range(EXAMPLES))
    texts = [f"{prompt}<go>{answer}<end>" for prompt, answer in examples if prompt not in barred]

    class UntilEnough(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step % 25 == 0:
                accuracy = greedy_accuracy(model, words, checked, is_solved, max_tokens)
                print(f"step {state.global_step}: {accuracy:.0%}", flush=True)
                control.should_training_stop = accuracy >= enough
                if state.global_step == state.max_steps and accuracy < enough:
                    raise RuntimeError(f"The warm start never got to {enough:.0%}.")

    teach(words, texts, folder, 2000, batch=batch, optim={"weight_decay": 0.01}, callbacks=[UntilEnough()])


def greedy_accuracy(model, words, problems, is_solved, max_tokens):
    prompts = [f"{problem.prompt}<go>" for problem in problems]
    encoded = words(prompts, padding=True, padding_side="left", return_tensors="pt")
    written = model.generate(**encoded, max_new_tokens=max_tokens, do_sample=False, pad_token_id=words.pad_token_id)
    answers = words.batch_decode(written[:, encoded.input_ids.shape[1] :], skip_special_tokens=True)
    return sum(map(is_solved, problems, answers)) / len(problems)
