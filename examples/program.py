"""An agent on the `openai` package, trained as it is.

    python examples/program.py

It guesses a number, and is told whether to go higher or lower. The same function runs against any server that has
OpenAI's protocol.
"""

import re

from openai import OpenAI


def guess(base_url, api_key, prompt, secret):
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "user", "content": prompt}]
    for _ in range(3):
        reply = client.chat.completions.create(model="any", messages=messages, max_tokens=12).choices[0].message
        numbers = [int(number) for number in re.findall(r"\d+", reply.content)]
        if numbers == [secret]:
            return 1.0
        hint = "Name one number." if len(numbers) != 1 else "Higher." if numbers[0] < secret else "Lower."
        messages += [reply, {"role": "user", "content": hint}]
    return 0.0


if __name__ == "__main__":
    import rollwise

    rollwise.Trainer(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        data=[{"prompt": "Pick a number between one and five.", "secret": secret} for secret in range(1, 5)],
        agent={"program": guess},
        prompts=2,
        samples=4,
        lr=3e-5,
    ).train()
