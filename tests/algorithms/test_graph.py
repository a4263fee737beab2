import graphlib
import itertools
import json
import operator

import numpy as np
import pytest
import tiny
import torch
from looping import ROWS, never, steps, train, weights

from rollwise.algorithms.graphpo import advantages as credit
from rollwise.algorithms.graphpo.embedding import Embedder, numbers
from rollwise.algorithms.graphpo.merging import Classes, State
from rollwise.algorithms.graphpo.schedule import default_schedule, share_out
from rollwise.algorithms.method import Method
from rollwise.algorithms.settings import GraphSettings
from rollwise.cli import main
from rollwise.ledger import Ledger
from rollwise.models.settings import EngineSettings
from rollwise.tree import Author, Finish, Origin, Segment, Tree

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def build(parents, rewards=(), classes=()):
    """A tree from `child: parent` names, and its nodes by name."""
    nodes = {"root": Segment(np.zeros(1, np.int32))}
    for name, parent in parents.items():
        nodes[name] = Segment(np.zeros(1, np.int32), nodes[parent], Author.POLICY, reward=dict(rewards).get(name))
    tree = Tree(0, nodes["root"])
    for names in classes:
        members = [nodes[name] for name in names]
        tree.classes |= dict.fromkeys(members, members)
    return tree, nodes


def vector_tree(**rewards):
    parents = {"a": "root", "b": "root", "c": "b", "b1": "b", "a1": "a", "a2": "a", "c1": "c"}
    tree, nodes = build(parents, {"a1": 1, "a2": 0, "b1": 0, "c1": 1} | rewards, ["ac"])
    tree.similarity = dict.fromkeys(tree.edges(), 0.5)
    return tree, nodes


def at_angle(degrees, key=0):
    return State(key, np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], np.float32))


def letter_count(problem, text):
    return sum(map(str.isalpha, text)) % 3


def ends_in_letter(completions, **_):
    return [float(text[-1:] in "abcdefghijklm") for text in completions]


def test_the_test_vector():
    (tree, nodes), settings = vector_tree(), GraphSettings()
    values = credit.pooled_values(tree, settings)
    columns = values, credit.correctness(tree, values, settings), credit.efficiency(tree, values, settings)
    total = credit.graph_advantages(tree, settings)
    expected = {
        "a": (0.6296, 1, 0.6690, 1.0669),
        "b": (0.5, -1, -0.6690, -1.0669),
        "c": (0.7083, 1, -0.6690, 0.9331),
        "b1": (0, -1, 0, -1),
        "a1": (1, 0.7920, 0, 0.7920),
        "a2": (0, -1.4107, 0, -1.4107),
        "c1": (1, 0.6187, 0, 0.6187),
    }
    assert values[tree.root] == 0.5
    for name, row in expected.items():
        assert [column.get(nodes[name], 0) for column in (*columns, total)] == pytest.approx(row, abs=1e-4)


def test_an_all_wrong_tree_has_no_advantage_and_an_all_correct_one_only_efficiency():
    wrong, _ = vector_tree(a1=0, c1=0)
    assert set(credit.graph_advantages(wrong, GraphSettings()).values()) == {0}
    right, nodes = vector_tree(a2=1, b1=1)
    found = credit.graph_advantages(right, GraphSettings())
    assert {name: found[node] for name, node in nodes.items() if found.get(node)} == pytest.approx(
        {"a": 0.1, "b": -0.1, "c": -0.1}
    )


def test_equal_gains_are_not_ranked_by_similarity():
    tree, nodes = build({"a": "root", "b": "root", "a1": "a", "a2": "a", "b1": "b"}, {"a1": 1, "a2": 1, "b1": 0})
    values = dict.fromkeys(nodes.values(), 1.0) | {nodes["a"]: 0.5}
    tree.similarity = {nodes["a1"]: 0.2, nodes["a2"]: 0.9}
    assert credit.correctness(tree, values, GraphSettings())[nodes["a1"]] == 0


def test_one_layer_is_grpo_with_the_population_std():
    rewards = np.random.default_rng(0).random(6)
    tree, _ = build(dict.fromkeys("abcdef", "root"), dict(zip("abcdef", rewards, strict=True)))
    centred = rewards - rewards.mean()
    assert list(credit.graph_advantages(tree, GraphSettings()).values()) == pytest.approx(centred / rewards.std())
    assert list(credit.graph_advantages(tree, GraphSettings(normalise=False)).values()) == pytest.approx(centred)


def test_values_by_children_ignore_leaf_counts_and_unscored_leaves_drop_out():
    parents = {"a": "root", "b": "root", "c": "root", "a1": "a", "a2": "a", "a3": "a", "c1": "c"}
    tree, nodes = build(parents, {"a1": 1, "a2": 1, "a3": 1, "b": 0})
    assert credit.pooled_values(tree, GraphSettings())[tree.root] == 0.75
    assert credit.pooled_values(tree, GraphSettings(value="children"))[tree.root] == 0.5
    assert not {nodes["c"], nodes["c1"]} & credit.graph_advantages(tree, GraphSettings()).keys()


def test_an_only_child_continues_the_edge_above_unless_its_class_has_another():
    parents = {"a": "root", "b": "root", "a1": "a", "b1": "b", "a2": "a1", "b2": "b1"}
    tree, _ = build(parents, {"a2": 1, "b2": 0})
    assert list(credit.graph_advantages(tree, GraphSettings()).values()) == [1, 1, 1, -1, -1, -1]
    tree, nodes = build(parents | {"c": "root"}, {"a2": 1, "b2": 1, "c": 0}, [["a1", "b1"]])
    found = credit.graph_advantages(tree, GraphSettings())
    assert found[nodes["a1"]] == found[nodes["a"]] > 0 == found[nodes["a2"]]


def test_nodes_without_a_state_get_no_extra_children(model_folder, tmp_path, batches):
    def dead_or_alike(problem, text):
        return None if text[:1] < "j" else len(text)

    graph = {"schedule": [8, 4], "edge_tokens": 1, "state": dead_or_alike}
    (row,) = steps(train(model_folder(), tmp_path, never, steps=1, method="graphpo", graph=graph))
    dead = [node for tree in batches[0].trees for node in tree.classes if tiny.VOCABULARY[node.tokens[0]] < "j"]
    assert row["graph/budget_moved"] > 0 and {len(node.children) for node in dead} == {4}


def test_a_node_joins_the_class_whose_farthest_member_is_closest():
    tree, nodes = build(dict.fromkeys("abcdef", "root"))
    classes = Classes(tree, np.cos(np.radians(20)))
    states = [at_angle(0), at_angle(15), at_angle(30), at_angle(18), at_angle(1, key=1), State(None)]
    assert [classes.place(nodes[n], s) for n, s in zip("abcdef", states, strict=True)] == [1, 0, 1, 0, 1, None]
    assert tree.classes[nodes["d"]] == [nodes["c"], nodes["d"]]  # though b alone is nearer


def test_crossed_merges_cannot_form_a_cycle():
    tree, nodes = build({"a1": "root", "b1": "root", "a2": "a1", "b2": "b1", "a3": "a1"})
    classes = Classes(tree, 1)
    keys = {"a1": "x", "b1": "y", "a2": "y", "b2": "x", "a3": "x"}
    assert [classes.place(nodes[name], State(key)) for name, key in keys.items()] == [1, 1, 0, 1, 0]
    assert tree.classes[nodes["a3"]] == [nodes["b2"], nodes["a3"]]


@pytest.mark.parametrize("seed", range(20))
def test_the_class_graph_never_has_a_cycle(seed):
    rng, (tree, _) = np.random.default_rng(seed), build({})
    classes, layer = Classes(tree, 0.9), [tree.root]
    for _ in range(5):
        layer = [Segment(np.zeros(1, np.int32), parent, Author.POLICY) for parent in layer for _ in range(2)]
        for node in layer:
            classes.place(node, at_angle(rng.uniform(0, 90)) if seed % 2 else State(int(rng.integers(4))))
    graph = {}
    for node, members in tree.classes.items():
        graph.setdefault(members[0], set()).add(tree.classes.get(node.parent, [tree.root])[0])
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) < 50  # raises on a cycle


def test_budget_moves_from_redundant_to_novel_nodes_within_its_bounds():
    assert share_out(5, [True, False, True, True]) == [6, 2, 6, 6]
    assert share_out(4, [False, True, False, True, True]) == [2, 6, 2, 5, 5]
    assert share_out(2, [True] + [False] * 5) == [4] + [1] * 5
    assert share_out(1, [True, False]) == [1, 1]
    assert share_out(4, [None, False, True, None]) == [4, 2, 6, 4]
    for children, novel in itertools.product(range(1, 7), itertools.product([False, True, None], repeat=5)):
        counts = share_out(children, novel)
        assert sum(counts) <= 5 * children and min(counts) >= 1 and max(counts) <= 2 * children


@pytest.mark.parametrize("samples", [2, 3, 4, 5, 8, 12, 16, 32, 64, 128])
def test_the_default_schedule_costs_about_what_chains_do(samples):
    schedule = default_schedule(samples)
    assert 0.8 <= sum(itertools.accumulate(schedule, operator.mul)) / (samples * len(schedule)) <= 1


def test_each_token_is_sampled_once_and_trained_once_at_the_edge_mean(model_folder, tmp_path, batches, monkeypatch):
    seen, updates = [], Method.updates
    monkeypatch.setattr(Method, "updates", lambda self, *args: seen.append(updates(self, *args)) or seen[-1])
    graph = {"schedule": [3, 2, 2], "state": letter_count}
    (row,) = steps(
        train(model_folder(), tmp_path, ends_in_letter, steps=1, method="graphpo", max_tokens=10, graph=graph)
    )
    (terms,), trees = seen[0], batches[0].trees
    assert [term.segment for term in terms] == [edge for tree in trees for edge in tree.edges()]
    for tree in trees:
        shares = [t.weight * len(t.segment.tokens) for t in terms if t.segment.path()[0] is tree.root]
        assert shares == pytest.approx([1 / (4 * len(shares))] * len(shares))
        assert all(len(edge.tokens) == 3 and edge.finish is Finish.EDGE for edge in tree.classes)
        assert all(
            sum(edge.depth == depth for edge in tree.edges()) <= most for depth, most in [(1, 3), (2, 6), (3, 12)]
        )
    assert row["tokens/generated"] == sum(len(term.segment.tokens) for term in terms)
    assert row["tokens/prefilled"] == sum(len(tree.root.tokens) - 1 for tree in trees)
    assert min(row[f"graph/{name}"] for name in ("merge_rate", "budget_moved", "tokens_saved")) > 0
    assert row["graph/largest_class"] > 1 and row["sampling/sampling_logp_difference/mean"] < 1e-5


def test_tree_is_graphpo_with_merging_off(model_folder, tmp_path):
    def run(name, **settings):
        return weights(train(model_folder(), tmp_path / name, ends_in_letter, steps=2, samples=8, **settings).model)

    tree = run("tree", method="tree")
    assert torch.equal(tree, run("apart", method="graphpo", graph={"state": lambda problem, text: None}))
    assert not torch.equal(tree, run("merged", method="graphpo", graph={"state": letter_count}))


def test_edges_end_at_the_delimiter(model_folder, tmp_path, batches):
    train(
        model_folder(),
        tmp_path,
        steps=1,
        method="tree",
        max_tokens=80,
        graph={"delimiter": r"\n", "schedule": [6, 2]},
    )
    inner = [edge.tokens.tolist() for tree in batches[0].trees for edge in tree.edges() if edge.children]
    newline = tiny.VOCABULARY.index("\n")
    assert len({len(tokens) for tokens in inner}) > 1
    assert all(tokens.index(newline) == len(tokens) - 1 for tokens in inner)


@pytest.mark.parametrize("reward", [never, ends_in_letter])
def test_paths_that_end_in_the_first_layer_train_on(model_folder, tmp_path, caplog, reward):
    graph = {"state": letter_count, "edge_tokens": 900, "schedule": [3, 2]}
    result = train(model_folder(), tmp_path, reward, steps=1, method="graphpo", max_tokens=1000, graph=graph)
    assert result.metrics[0]["graph/mean_depth"] == 1 and weights(result.model).isfinite().all()
    assert "does not branch" in caplog.text


def test_graphs_are_replayed_whole_with_frozen_advantages(model_folder, tmp_path, batches):
    settings = {"method": "graphpo", "graph.state": letter_count, "replay.enabled": True, "samples": 8}
    rows = steps(train(model_folder(), tmp_path, ends_in_letter, ROWS[:4], steps=2, **settings))

    def content(batch, part):
        pairs = [pair for group in batch.groups for pair in getattr(group, part).items()]
        return sorted((segment.sequence().tolist(), advantage) for segment, advantage in pairs)

    assert content(batches[1], "replayed") == content(batches[0], "fresh")
    assert rows[1]["tokens/replayed"] == rows[0]["tokens/trained"] > 0
    assert all(tree.edges(Origin.REPLAYED) for tree in batches[1].trees)


@pytest.mark.parametrize("state", ["path", "summary", "frozen"])
def test_embedded_states_merge_and_summaries_are_on_the_ledger(model_folder, tmp_path, batches, state):
    graph = {"state": "path" if state == "path" else "summary", "threshold": 0.3, "summary_tokens": 5}
    graph |= {"summariser": model_folder("mistral")} if state == "frozen" else {}
    (row,) = steps(train(model_folder(), tmp_path, ends_in_letter, steps=1, method="graphpo", samples=8, graph=graph))
    trees = batches[0].trees
    assert row["graph/merge_rate"] > 0 and all(tree.similarity for tree in trees)
    assert (row["tokens/summary"] > 0) == (state != "path")
    assert row["tokens/generated"] == sum(len(edge.tokens) for tree in trees for edge in tree.edges())


def test_a_long_state_is_embedded_by_its_end_and_numbers_must_agree():
    opening = "Let us think about the problem carefully and in small steps. " * 60
    texts = [
        opening + "So the triangle is isosceles. " * 20,
        opening + "The train arrives before the car. " * 20,
    ]
    first, second, plus, minus = Embedder(MINILM, EngineSettings(), Ledger()).states([*texts, "x = 3", "x = -3"])
    assert first.embedding @ second.embedding < 0.9  # cut to their opening, they would be equal
    assert plus.embedding @ minus.embedding > 0.8 and plus.key != minus.key
    assert numbers("7-3=4, 7 - 3, (1)-2, y = -2.5") == {"7", "3", "4", "1", "2", "-2.5"}


def test_the_probe_tells_a_telling_state_from_an_idle_one(model_folder, tmp_path, capsys):
    (tmp_path / "own.py").write_text(
        "def reward(completions, **_): return [float(text[:1] < 'j') for text in completions]\n"
        "def telling(problem, text): return text[:1] < 'j', len(text)\n"
        "def idle(problem, text): return text[-1:] < 'j', len(text)\n"
    )
    flags = f"--model {model_folder()} --data generated:words --reward {tmp_path}/own.py:reward --max-tokens 9"
    found = {}
    for state in (f"{tmp_path}/own.py:telling", f"{tmp_path}/own.py:idle", "summary"):
        assert main(["probe", *flags.split(), "--graph.schedule", "5,2,2", "--graph.state", state, "--json"]) == 0
        found[state.rpartition(":")[2]] = json.loads(capsys.readouterr().out)
    (telling,), (idle,) = found["telling"]["thresholds"], found["idle"]["thresholds"]
    assert telling["agree_merged"] > 0.95 and telling["agree_apart"] < 0.5 and idle["agree_merged"] < 0.75
    rates = [row["merge_rate"] for row in found["summary"]["thresholds"]]
    assert rates[0] > rates[-1] and found["summary"]["summary_tokens"] > 0 == found["idle"]["summary_tokens"]


def test_with_a_delimiter_the_default_schedule_has_no_more_leaves_than_samples():
    assert [default_schedule(samples, even=False) for samples in (3, 8, 12)] == [(3,), (2, 2, 2), (3, 2, 2)]


def test_a_trees_metrics_estimate_what_a_chains_do(model_folder, tmp_path):
    def first_step(method):
        settings = {"steps": 1, "prompts": 12, "samples": 32, "max_tokens": 24, "graph.state": "none"}
        return train(model_folder(), tmp_path / method, never, method=method, **settings).metrics[0]

    chain, tree = first_step("grpo"), first_step("tree")
    assert tree["completions/mean_length"] == pytest.approx(chain["completions/mean_length"], abs=1.5)
    assert tree["completions/clipped_ratio"] == pytest.approx(chain["completions/clipped_ratio"], abs=0.1)
