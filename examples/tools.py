"""An agent with a calculator.

    python examples/tools.py

SmolLM2's chat template knows no tools, so this brings a small one that does, with a worked call in it. Models such
as Qwen 2.5 need only `--agent.tools examples/tools.py:multiply`.
"""

TEMPLATE = """\
<|im_start|>system
Tools: {% for tool in tools or [] %}{{ tool.function.name }}({{ tool.function.parameters.required | join(", ") }})\
{% endfor %}<|im_end|>
{% set worked = [
    {"role": "user", "content": "What is 12 times 34?"},
    {"role": "assistant", "tool_calls": [{"function": {"name": "multiply", "arguments": {"a": 12, "b": 34}}}]},
    {"role": "tool", "content": "408"},
    {"role": "assistant", "content": "The answer is 408."},
] %}
{% for message in worked + messages %}
<|im_start|>{{ "user" if message.role == "tool" else message.role }}
{{ message.content }}{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: One factor.
        b: The other.
    """
    return int(a) * int(b)


if __name__ == "__main__":
    import rollwise

    result = rollwise.Trainer(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        data=[{"prompt": f"What is {a} times {a + 17}?", "answer": a * (a + 17)} for a in range(41, 43)],
        agent={"tools": [multiply], "turns": 2, "observation_tokens": 40},
        chat={"template": TEMPLATE},
        prompts=2,
        samples=4,
        max_tokens=40,
        lr=3e-5,
    ).train()
    print(
        f"{result.metrics[-1]['calls/tool']:.0f} calls, of which {result.metrics[-1]['calls/tool_failed']:.0f} failed"
    )
