"""How noisy are the advantages of groups, trees and graphs on a fixed policy?

    python studies/variance.py runs/countdown/start

Each estimator runs many times on the same problems, and nothing is trained. For a first line that recurs,
the variance is that of its advantage from one rollout to the next. Signal to noise is the squared
length of the mean gradient over its variance, scaled to 1,000 generated tokens.
"""

import argparse
from collections import defaultdict

import numpy as np
import torch

from rollwise.config.config import Config
from rollwise.learner.engine import LocalEngine
from rollwise.learner.settings import WorkerSettings
from rollwise.study.settings import Study
from rollwise.training.job import prepare
from rollwise.training.state import State
from rollwise.tree import stream


def measure(config, problems, repeats):
    with prepare(config) as job:
        engine = LocalEngine(WorkerSettings.part_of(config), config.objective, job.pictures, job.ledger)
        state = State(job, engine, engine.sampler)
        advantages = defaultdict(list)
        gradients = []
        for repeat in range(repeats):
            trees = [job.task.new_tree(index, stream("variance", repeat, index)) for index in range(problems)]
            batch = job.method.new_batch()
            job.method.grow(trees, state.sampler, state.judge.score)
            job.method.credit(batch, trees)
            job.method.filter(batch)
            for group in batch.groups:
                first = {}  # the first line's advantage, once for each rollout
                for segment, advantage in group.fresh.items():
                    if segment.depth == 1:
                        first.setdefault(job.task.text(segment).partition("\n")[0], advantage)
                for line, advantage in first.items():
                    advantages[group.tree.problem, line].append(advantage)
            engine.learner.accumulate(job.method.updates(batch, 0)[0])
            gradients.append(torch.cat([weight.grad.flatten() for weight in state.policy.trainable().values()]))
        tokens = job.ledger["tokens/generated"] / repeats
    recurring = [values for values in advantages.values() if len(values) > 1]
    variance = np.average([np.var(values, ddof=1) for values in recurring], weights=[len(v) - 1 for v in recurring])
    total = np.var([value for values in recurring for value in values])
    noise = float(torch.stack(gradients).var(0).sum())
    signal = float(torch.stack(gradients).mean(0).square().sum()) - noise / repeats
    return variance, variance / total, signal / noise * 1000 / tokens


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--problems", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=32)
    args = parser.parse_args()
    study = Study.open(__file__.replace("variance.py", "countdown/study.yaml"))
    print("arm      variance of a first line's advantage  share of all its variance  gradient's signal to noise")
    for arm in ("grpo", "tree", "graphpo"):
        config = Config.build(study.arms[arm] | {"model": args.model, "prompts": args.problems}, study.base)
        variance, share, ratio = measure(config, args.problems, args.repeats)
        print(f"{arm:7}  {variance:36.3f}  {share:25.0%}  {ratio:26.3f}", flush=True)
