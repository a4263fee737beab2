import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import tiny

from rollwise import GRPO
from rollwise.algorithms.batch import ScoredGroup, weighted_terms
from rollwise.algorithms.grpo import Context
from rollwise.algorithms.rules import centred, standard
from rollwise.algorithms.settings import AlgorithmSettings
from rollwise.algorithms.stages import Growth
from rollwise.inference.startup import load_policy
from rollwise.learner.learner import Learner
from rollwise.learner.settings import LossSettings, OptimSettings
from rollwise.ledger import Ledger
from rollwise.models.settings import EngineSettings, LoraSettings
from rollwise.models.truncation import Truncation
from rollwise.tree import Author, Segment, Term


def leaves(*rewards, length=1):
    return [Segment(np.zeros(length, np.int32), reward=reward) for reward in rewards]


def advantages(answers, rule):
    context = Context(AlgorithmSettings(credit={"rule": rule}), SimpleNamespace(environment=None), None, Ledger())
    return Growth(GRPO(context)).group_advantages(None, answers)


@pytest.mark.parametrize("rule", [standard, centred])
@pytest.mark.parametrize(
    "rewards", [[0.7], [0.1] * 7, [0.1 + 0.2, 0.3], [float(np.float32(1000.1)), 1000.1], [1, None]]
)
def test_one_member_or_rounding_gives_exactly_zero(rule, rewards):
    assert set(advantages(leaves(*rewards), rule).values()) == {0.0}


def test_small_rewards_that_really_differ_keep_their_advantage():
    assert list(advantages(leaves(0, 2e-7), centred).values()) == pytest.approx([-1e-7, 1e-7], rel=1e-9)


def test_fresh_and_replayed_answers_are_each_a_mean_over_their_own_group():
    def group(count, length):
        return dict.fromkeys(leaves(*[0] * count, length=length), 1.0)

    groups = [ScoredGroup(None, group(4, 5), group(2, 3)), ScoredGroup(None, group(4, 2))]
    shares = [
        term.weight * len(term.segment.tokens)
        for term in weighted_terms(groups, "sequence", 9, lambda segment: [segment])
    ]
    assert shares == pytest.approx([1 / 8] * 8 + [1 / 4] * 2)  # replay leaves the fresh term as it was


def test_the_unbiased_estimator_gives_the_exact_policy_gradient(tmp_path):
    """Every tree of two children and two grandchildren each, by its chance, through the real learner."""
    folder = tiny.save_model("llama", tmp_path, vocab_size=2, bos_token_id=None, eos_token_id=None)
    stock, rewards = tiny.stock_model(folder), {(0, 0): 0.0, (0, 1): 1.0, (1, 0): 0.3, (1, 1): -0.5}

    def child(parent, token):
        segment = Segment(np.array([token], np.int32), parent, Author.POLICY)
        segment.logprobs = tiny.flat_logprobs(stock, segment).detach().numpy()
        return segment

    def prompt():
        return Segment(np.array([1, 0, 1], np.int32))

    for (first, second), reward in rewards.items():
        leaf = child(child(prompt(), first), second)
        (-reward * (tiny.flat_logprobs(stock, leaf.parent) + tiny.flat_logprobs(stock, leaf)).exp()).backward()

    def value(node):
        return np.mean([value(c) for c in node.children]) if node.children else rewards[tuple(node.answer())]

    terms = []
    for a, b, a1, a2, b1, b2 in itertools.product((0, 1), repeat=6):
        root = prompt()
        for token, below in ((a, (a1, a2)), (b, (b1, b2))):
            node = child(root, token)
            for grandchild in below:
                child(node, grandchild)
        edges = list(root.walk())[1:]
        chance = np.exp(sum(float(edge.logprobs[0]) for edge in edges))
        for edge in edges:
            baseline = np.mean([value(sibling) for sibling in edge.parent.children if sibling is not edge])
            share = np.prod([1 / len(ancestor.children) for ancestor in edge.path()[:-1]])
            terms.append(Term(edge, value(edge) - baseline, chance * share))

    policy = load_policy(folder, EngineSettings(device="cpu"), LoraSettings())
    assert Learner(policy, LossSettings(), OptimSettings(), Truncation(), Ledger()).accumulate(terms)
    assert tiny.relative_error(tiny.gradient(policy.model), tiny.gradient(stock)) < 1e-4
