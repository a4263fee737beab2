"""Real processes over gloo, against one process in which no answers merge."""

import os
import shutil
import signal
import threading
import time

import families
import forks
import looping
import numpy as np
import programs
import pytest
import ranks
import seeing
import standin
import tiny
import torch
from safetensors.torch import load_file
from unmerged import unmerged

from rollwise import RollwiseError
from rollwise.cli import main
from rollwise.distributed.scatter import scatter
from rollwise.runs.folder import RunFolder, training_rows

COLD = "--sampling.temperature 0.3 --sampling.stop 7"  # answers agree for some tokens, and end apart
CASES = {
    "grpo": f"--loss.kl 0.1 --optim.mini-batches 2 --engine.batch-tokens 30 --eval.holdout 2 --lr null {COLD}",
    "one tree": "--prompts 1 --samples 3 --steps 6 --lr null",
    "dapo": "--method dapo",
    "repo": "--method repo --prompts 5 --order.revisit null",
    "eframe": "--method eframe --samples 2 --rehearse.every 1",
    "graphpo": f"--method graphpo --graph.schedule 6,2 --graph.edge-tokens 1 --graph.state {looping.__file__}:is_digit "
    + COLD,
    "auto": f"--method auto --steps 18 --max-tokens 2 --review.updates 1 --reward {looping.__file__}:lost_aside "
    "--rewards.correct-by lost_aside",  # its first 16 steps are undone
    "agent": f"--agent.environment {looping.__file__}:nudge --agent.stop a --max-tokens 40",
    "gspo": f"--method gspo --prompts 1 --optim.passes 2 --agent.environment {looping.__file__}:nudge --agent.stop a "
    "--max-tokens 40 --loss.clip-low 0.9 --loss.clip-high 9",
    "program": f"--method gspo --prompts 1 --steps 2 --optim.passes 2 --agent.program {programs.__file__}:rewriting "
    "--loss.clip-low 0.9 --loss.clip-high 9",
    "distill": "--method distill --distill.teacher TEACHER --prompts 1 --steps 2",
    "sft": "--method sft --samples 1 --dataset.completion answer --chat.template none",
    "pictures": "--prompts 2 --lr null",
    "lora": "--lora.rank 2 --lora.tokens 7 --lora.tokens 8 --loss.kl 0.1 --lr null",
    "plain lora": "--lora.rank 2 --loss.kl 0.1",  # a server loads no rows of tokens
    "four bits": "--lora.rank 1 --lora.four-bit --steps 2",
    "experts": "--steps 2 --optim.state offloaded --loss.router-aux 0.1",
    "experts with lora": "--steps 2 --lora.rank 2",
    "qwen3_5": f"--steps 2 --engine.batch-tokens 30 {COLD}",
    "granitemoehybrid with lora": "--steps 2 --lora.rank 2",
    "lfm2": "--steps 2",
    "gemma4": "--steps 2",
    "gpt_oss": "--steps 2",
}
MODES = {"replicated": [], "sharded": ["--engine.shard"]}
PAIRS = [(case, mode) for case in CASES if case != "plain lora" for mode in MODES]


class Bench:
    def __init__(self, root, model):
        self.root, self.model = root, model
        self.experts = tiny.save_model("qwen3_moe", root / "experts")
        self.rows = looping.write_rows(root / "rows.jsonl", looping.ROWS[:6])
        for seed in range(2):
            seeing.noise(seed).save(root / f"{seed}.png")
        rows = [{"prompt": "what?", "images": images} for images in (["0.png"], ["1.png"], [])]
        self.seer = [seeing.save_model("qwen2_5_vl", root / "seer"), looping.write_rows(root / "seen.jsonl", rows)]

    def model_and_data(self, case):
        if family := families.BY_TYPE.get(case.split()[0]):
            folder = self.root / family.model_type
            return str(folder) if folder.exists() else family.save(folder), self.rows
        return self.seer if case == "pictures" else (self.experts if "experts" in case else self.model, self.rows)

    def command(self, case, name, *more):
        model, data = self.model_and_data(case)
        usual = f"--reward {looping.__file__}:starts_in_hex --prompts 3 --samples 6 --max-tokens 8 --lr 1e-3 --steps 4"
        where = ["--model", model, "--data", data, "--out", str(self.root / name), "--engine.device", "cpu"]
        own = [self.experts if word == "TEACHER" else word for word in CASES[case].split()]
        return ["train", *where, "--resume", "--log.quiet", *usual.split(), *own, *more]

    def assert_alike(self, case, name, alone=None):
        alone = alone or f"{case}-alone"
        if not (self.root / alone).exists():
            with unmerged():
                assert main(self.command(case, alone)) == 0
        found, expected = RunFolder(self.root / name), RunFolder(self.root / alone)
        keys = ["step", "reward", "grad_norm", "kl", "updates/taken", "eval/accuracy", "replay/ratio", "entropy"]
        keys += ["learning_rate", "updates/kl", "distill/kl"]
        keys += [f"tokens/{kind}" for kind in ("generated", "trained", "replayed", "discarded", "observed")]
        for row, other in zip(found.metrics.read(), expected.metrics.read(), strict=True):
            assert {k: row[k] or 0 for k in keys & row.keys()} == pytest.approx(
                {k: other[k] or 0 for k in keys & other.keys()}, rel=2e-3, abs=1e-6
            )
        if COLD in CASES[case]:
            merged, plain = (training_rows(run.metrics.read())[-1] for run in (found, expected))
            assert plain["tokens/decoded"] == plain["tokens/generated"]
            assert merged["tokens/decoded"] < 0.8 * plain["tokens/decoded"]
            assert merged["tokens/learner"] < plain["tokens/learner"]
        start = looping.weights(self.model_and_data(case)[0])
        finite = start.isfinite()  # Gemma 4's audio tower stores bounds that are not
        assert tiny.relative_error(*((looping.weights(run.model) - start)[finite] for run in (found, expected))) < 0.01


@pytest.fixture(scope="module")
def bench(tmp_path_factory, model_folder):
    return Bench(tmp_path_factory.mktemp("ranks"), model_folder())


def test_two_ranks_match_one_process(bench, subtests):
    halved = bench.command("grpo", "halved", "--engine.shard", "--engine.dtype", "bfloat16", "--sampling.temperature=1")
    still = bench.command("dapo", "still", "--engine.shard", "--engine.dtype", "bfloat16", "--lr", "1e-7")
    lora = bench.command("lora", "lora-halved", "--engine.shard", "--engine.dtype", "bfloat16")
    commands = {(case, mode): bench.command(case, f"{case}-{mode}", *MODES[mode]) for case, mode in PAIRS}
    for mode in MODES:
        commands["dapo", mode][:0] = ["frozen", bench.experts]
    ranks.run(2, [halved, still, lora, *commands.values()], bench.root, fresh=True)  # each orders sets its way
    assert (bench.root / "rank-0.log").read_text().count("The frozen model's log-probs agree.") == len(MODES)
    assert (bench.root / "rank-0.log").read_text().count("go back to those of step 0") == len(MODES)
    assert 0 < RunFolder(bench.root / "halved").metrics.read()[-2]["sampling/sampling_logp_difference/mean"] < 0.05
    assert tiny.stock_model(bench.root / "halved/model").dtype == torch.float32
    moved = looping.weights(bench.root / "still/model") - looping.weights(bench.model)
    assert 0 < moved.abs().max() < 1e-6  # the shards start from the stored weights, not from the copy in bfloat16
    assert RunFolder(bench.root / "lora-halved").metrics.read()[-1]["kl"] > 0
    for case, mode in PAIRS:
        with subtests.test(case=case, mode=mode):
            bench.assert_alike(case, f"{case}-{mode}")
    rows = RunFolder(bench.root / "one tree-sharded").metrics.read()
    assert {row["updates/taken"] for row in rows} == {0, 1}  # some steps had no work for any rank


def test_ranks_take_a_gradient_again_together_when_it_overflows_float16(bench):
    half = ["--engine.dtype", "float16", "--steps", "2", "--loss.kl", "1000", "--lr", "0.03"]
    assert main(bench.command("plain lora", "half-alone", *half)) == 0
    commands = {mode: bench.command("plain lora", f"half-{mode}", *half, *flags) for mode, flags in MODES.items()}
    ranks.run(2, [*commands.values()], bench.root)
    expected = training_rows(RunFolder(bench.root / "half-alone").metrics.read())
    for mode in MODES:
        rows = training_rows(RunFolder(bench.root / f"half-{mode}").metrics.read())
        assert [row["grad_norm"] for row in rows] == pytest.approx([row["grad_norm"] for row in expected], rel=0.1)
        assert rows[-1]["tokens/trained"] == expected[-1]["tokens/trained"]
        assert rows[-1]["tokens/backward"] - rows[0]["tokens/backward"] > 1.5 * rows[0]["tokens/backward"]


def go_back(run, step):
    """As if the run had been killed after that step's checkpoint."""
    for path in (run / "model", *sorted(run.glob("checkpoints/step-*"))[step:]):
        shutil.rmtree(path)


def test_checkpoints_move_between_one_two_and_three_ranks(bench):
    assert main(bench.command("repo", "up", "--steps", "1")) == 0
    downs = [bench.command("repo", f"down-{mode}", "--steps", "2", *flags) for mode, flags in MODES.items()]
    own_rate = bench.command("grpo", "own rate", "--checkpoint-every", "1", "--checkpoint.keep", "null")
    assert main(own_rate) == 0
    go_back(bench.root / "own rate", 1)
    downs.append([*own_rate, "--engine.shard"])
    ranks.run(2, [bench.command("repo", "up", "--steps", "2", "--engine.shard"), *downs], bench.root)
    go_back(bench.root / "own rate", 2)
    shutil.copytree(bench.root / "up", bench.root / "across")
    ranks.run(3, [bench.command("repo", "up", "--engine.shard"), bench.command("repo", "across"), own_rate], bench.root)
    bench.assert_alike("grpo", "own rate")
    assert len(list((bench.root / "up/checkpoints/step-000004/optimizer").glob("*.safetensors"))) == 3
    assert main(["export", str(bench.root / "up"), "--out", str(bench.root / "exported")]) == 0
    assert looping.weights(bench.root / "exported").equal(looping.weights(bench.root / "up/model"))
    for mode in MODES:
        assert main(bench.command("repo", f"down-{mode}")) == 0
    for name in ("up", "across", "down-replicated", "down-sharded"):
        bench.assert_alike("repo", name)


@pytest.mark.parametrize(("victim", "number"), [(1, signal.SIGKILL), (0, signal.SIGKILL), (None, signal.SIGTERM)])
def test_when_a_rank_dies_the_job_ends_and_resumes(bench, tmp_path, victim, number):
    name = f"killed-{victim}"
    folder, flags = RunFolder(bench.root / name), ["--engine.shard", "--steps", "9999", "--checkpoint.keep", "9999"]
    with ranks.launched(2, [bench.command("repo", name, *flags, "--checkpoint-every", "2")], tmp_path) as processes:
        while len(folder.metrics.read()) < 3:
            assert all(process.is_alive() for process in processes)
            time.sleep(0.02)
        for process in processes if victim is None else [processes[victim]]:
            os.kill(process.pid, number)
        assert all(forks.status(process, 60) for process in processes)
    logged, saved = len(folder.metrics.read()), folder.checkpoints.latest().state["progress"]["step"]
    assert saved == logged if victim is None else saved >= max(2, logged - 2)
    steps = ["--steps", str(saved + 2)]
    assert main(bench.command("repo", name, *steps)) == main(bench.command("repo", f"{name}-unbroken", *steps)) == 0
    rewards = [[row["reward"] for row in RunFolder(bench.root / n).metrics.read()] for n in (name, f"{name}-unbroken")]
    assert rewards[0] == rewards[1]


def test_dealing_keeps_trees_whole_where_it_can_and_evens_the_load():
    assert sorted(map(len, scatter([range(8)], len, [0] * 4))) == [2, 2, 2, 2]
    assert scatter(["aaa", "bb", "c"], len, [0, 0]) == [list("aaa"), list("bbc")]
    rng = np.random.default_rng(0)
    for _ in range(200):
        groups = [[(tree, i) for i in range(rng.integers(1, 20))] for tree in range(rng.integers(1, 12))]
        shards = scatter(groups, len, [0] * rng.integers(1, 9))
        assert sorted(item for hand in shards for item in hand) == [item for group in groups for item in group]
        assert max(map(len, shards)) <= 2 * sum(map(len, groups)) / len(shards) + 1


def test_four_ranks_in_two_sets_of_shards_match_one_process_also_on_a_server(bench):
    hybrid = ["--engine.shard", "--engine.shard-size", "2"]
    with standin.StandIn(bench.model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        served = ["--vllm.urls", server.url, "--steps", "2", "--max-tokens", "2"]
        commands = [bench.command(case, f"{case}-served", *hybrid, *served) for case in ("plain lora", "repo")]
        commands += [bench.command("experts", "hybrid", *hybrid, "--steps", steps) for steps in "12"]
        try:
            ranks.run(4, commands, bench.root)
            server.restart()
            for case in ("plain lora", "repo"):
                assert main(bench.command(case, f"{case}-served-alone", *served)) == 0
                bench.assert_alike(case, f"{case}-served", f"{case}-served-alone")
        finally:
            server.shutdown()
    bench.assert_alike("experts", "hybrid")
    files = (bench.root / "hybrid/checkpoints/step-000002/weights").glob("*.safetensors")
    parts = [tensor for path in files for name, tensor in load_file(path).items() if name == "lm_head.weight"]
    assert len(parts) == 2 and sum(map(len, parts)) == len(tiny.VOCABULARY)  # each half is written once


def test_sharding_that_cannot_work_is_refused_before_any_rank_loads(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "6")
    with pytest.raises(RollwiseError, match="shard_size is 4, which does not divide the 6 ranks"):
        looping.train(model_folder(), tmp_path, engine={"shard": True, "shard_size": 4})
    with pytest.raises(RollwiseError, match="cannot split 8-bit moments"):
        looping.train(model_folder(), tmp_path, engine={"shard": True}, optim={"state": "8bit"})


def test_sharding_that_would_do_nothing_is_named(model_folder, tmp_path, caplog):
    looping.train(model_folder(), tmp_path, steps=1, **{"engine.shard": True})
    assert "engine.shard will have no effect" in caplog.text
