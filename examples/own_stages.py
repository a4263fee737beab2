"""A credit rule and a retrieval strategy of your own, without touching the package.

    python examples/own_stages.py

From the command line, name them as `--credit.rule examples/own_stages.py:brief_and_right`.
"""

import numpy as np


def brief_and_right(rewards: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """One group's advantages: centred rewards, of which the longest answer keeps half."""
    discounted = rewards * (1 - 0.5 * lengths / lengths.max())
    return discounted - discounted.mean()


def best_and_worst(rewards: np.ndarray, count: int, rng: np.random.Generator) -> set[int]:
    """Which of a prompt's stored answers come back. Their rewards are given oldest first."""
    return {int(rewards.argmax()), int(rewards.argmin())}


if __name__ == "__main__":
    import rollwise

    rollwise.Trainer(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        data="generated:stories,count=6",
        chat={"template": "none"},
        reward="calculator",
        sampling={"stop": ["\n", "="]},
        method="repo",
        credit={"rule": brief_and_right},
        replay={"strategy": best_and_worst},
        prompts=6,
        max_tokens=16,
        lr=3e-5,
        steps=3,
    ).train()
