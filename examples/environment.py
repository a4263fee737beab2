"""An environment of your own: after a wrong answer, the model may try again.

    python examples/environment.py

From the command line, name it as `--agent.environment examples/environment.py:second_chance`.
"""

import re


def second_chance(problem, turns: list[str]) -> str | None:
    """The text that follows the policy's last turn, or None to end the episode."""
    if re.findall(r"\d+", turns[-1])[-1:] == [problem.answer]:
        return None
    return "\n<|im_start|>user\nThat is wrong. Try again.<|im_end|>\n<|im_start|>assistant\n"


if __name__ == "__main__":
    import rollwise

    rollwise.Trainer(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        data="generated:words,count=2",
        agent={"environment": second_chance, "turns": 2},
        system="Answer with one short equation.",
        prompts=2,
        samples=4,
        max_tokens=256,
        lr=3e-5,
    ).train()
