"""`rollwise probe`: one step's graphs, grown without merging and without learning."""

from typing import Any

from rollwise.algorithms.graphpo.algorithm import Graph
from rollwise.algorithms.graphpo.probe import THRESHOLDS, StateRecorder, agreement, merged
from rollwise.config.config import Config
from rollwise.errors import RollwiseError
from rollwise.inference.startup import load_policy, sampler_for
from rollwise.models.truncation import Truncation
from rollwise.rewards.scorer import TrainerState
from rollwise.rollout.growth import grow
from rollwise.rollout.judge import Judge
from rollwise.training.job import prepare
from rollwise.tree import stream


def probe(config: Config) -> dict[str, Any]:
    with prepare(config) as job:
        graph = job.method.growth
        if not isinstance(graph, Graph) or config.graph.state == "none":
            raise RollwiseError("There are no states to probe. Use --method graphpo with a --graph.state.")

        judge = Judge(job.task, job.ledger, TrainerState, overlap=False)
        graph.states = recorder = StateRecorder(graph.states)
        stops = config.sampling.stop_tokens
        policy = load_policy(config.model, config.engine, None, stops, pictures=job.pictures, chat=config.chat)
        sampler = sampler_for(policy, Truncation.of(config.sampling), job.ledger)
        problems = job.curriculum.upcoming(0, config.prompts)
        trees = [job.task.new_tree(index, stream(config.seed, "probe", i)) for i, index in enumerate(problems)]
        with job.ledger.timed("sample"):
            grow(sampler, [graph.grow(tree, judge.score) for tree in trees])

    embedded = config.graph.state in ("path", "summary")
    rows = [
        {"threshold": threshold if embedded else None}
        | agreement([merged(tree, recorder.seen[tree], threshold) for tree in trees])
        for threshold in (sorted({*THRESHOLDS, config.graph.threshold}) if embedded else [1.0])
    ]
    totals = job.ledger.totals()
    return {
        "problems": len(trees),
        "mixed": sum(len({leaf.correct for leaf in tree.leaves()}) > 1 for tree in trees),
        "states": sum(map(len, recorder.seen.values())),
        "thresholds": rows,
        "answer_tokens": totals["tokens/generated"],
        "summary_tokens": totals["tokens/summary"],
        "summary_prompt_tokens": totals["tokens/prefilled"] - sum(len(tree.root.inputs) for tree in trees)
        if totals["tokens/summary"]
        else 0,
        "embed_seconds": totals.get("seconds/embed", 0),
        "seconds": sum(value for name, value in totals.items() if name.startswith("seconds/")),
    }
