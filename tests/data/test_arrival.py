"""Random conversations in random layouts under the real templates: nothing is lost, and nothing wrongly trained."""

import json
import random
import re

import pytest
import templates

from rollwise import RollwiseError
from rollwise.data.load import load_problems
from rollwise.data.prompts import Prompter
from rollwise.data.settings import ChatSettings, DataSettings
from rollwise.rollout.demonstrations import DemonstrationEncoder

FEATURES = ["system", "calls", "several", "beside", "reasoning"]
FILLERS = ["", "", ' "é" ', "\n", " {a: 1} ", " \\ ", " 文 ", " <|im_end|> ", " </s> "]


class Writer:
    """Every text has words of its own, and it is noted where each must end up."""

    def __init__(self, rng, features):
        self.rng, self.features = rng, features
        self.count = 0
        self.trained, self.context = [], []

    def text(self, *lists):
        self.count += 1
        words = [f"w{self.count}{end}w" for end in "ab"]
        for each in lists:
            each += words
        return f"{words[0]} {self.rng.choice(FILLERS)}{words[1]}"

    def has(self, feature):
        return feature in self.features and self.rng.random() < 0.6

    def turn(self, calls, is_trained):
        into = [self.trained] if is_trained else []
        turn = {"role": "assistant", "content": "", "weight": int(is_trained)}
        if self.has("reasoning"):
            turn["reasoning_content"] = self.text(*into)
        if not calls or self.has("beside"):
            turn["content"] = self.text(*into or [self.context])
        if calls:
            turn["calls"] = [{"name": "ask", "arguments": {"q": self.text(*into or [self.context])}} for _ in calls]
        return turn

    def conversation(self):
        messages = [{"role": "system", "content": self.text(self.context)}] if self.has("system") else []
        for left in reversed(range(self.rng.randint(1, 3))):
            messages.append({"role": "user", "content": self.text(self.context)})
            for _ in range(self.has("calls") + self.has("calls")):
                calls = range(1 + self.has("several"))
                messages.append(self.turn(calls, self.rng.random() < 0.7))
                messages += [{"role": "tool", "content": self.text(self.context)} for _ in calls]
            messages.append(self.turn((), not left or self.rng.random() < 0.7))
        return messages


def openai(message):
    calls = [{"function": call | {"arguments": json.dumps(call["arguments"])}} for call in message.pop("calls", [])]
    return [message | {"tool_calls": calls or None}]


def sharegpt(message):
    role = {"user": "human", "assistant": "gpt", "tool": "observation"}.get(message["role"], "system")
    marks = {"loss": bool(message.get("weight"))}
    said = {"from": role, "value": message["content"], "thinking": message.get("reasoning_content"), **marks}
    calls = [{"from": "function_call", "value": json.dumps(call), **marks} for call in message.get("calls", [])]
    return [said, *calls] if said["value"] or said["thinking"] else calls


def typed_parts(message):
    parts = [{"type": "thinking", "thinking": message["reasoning_content"]}] if "reasoning_content" in message else []
    parts += [{"type": "text", "value": message["content"]}] if message["content"] else []
    parts += [{"type": "tool_use", "name": c["name"], "input": c["arguments"]} for c in message.get("calls", [])]
    if message["role"] == "tool":
        return [{"role": "user", "content": [{"type": "tool_result", "content": message["content"]}]}]
    return [{"role": message["role"], "content": parts, "masked": not message.get("weight")}]


def words_in(texts):
    return re.findall(r"w\d+[ab]w", " ".join(texts))


@pytest.mark.parametrize("family", [*templates.IN_TRL, "smollm3", *templates.OURS])
def test_every_text_is_trained_or_context_as_the_data_says_or_the_row_is_refused(family):
    words = templates.tokenizer(family)
    prompter = Prompter(words, None, ChatSettings())
    encoder = DemonstrationEncoder(prompter)
    rng = random.Random(family)
    taken = 0
    for number in range(12 if family in templates.TAKES else 4):
        features = (
            templates.TAKES[family].split()
            if family in templates.TAKES and number < 10
            else rng.sample(FEATURES, number % 6)
        )
        writer = Writer(rng, features)
        layout = rng.choice([openai, sharegpt, typed_parts])
        row = {"messages": [each for message in writer.conversation() for each in layout(message)]}
        if "calls" in features:
            properties = {"q": {"type": "string", "description": "what"}}
            schema = {"type": "object", "properties": properties}
            row["tools"] = [{"name": "ask", "description": writer.text(writer.context), "parameters": schema}]
        try:
            pieces = encoder.encode(*load_problems([row], DataSettings()), DataSettings()).texts(words)
        except RollwiseError:
            if set(features) <= set(templates.TAKES.get(family, "").split()):
                raise
            continue
        taken += 1
        turns = [text for is_trained, text in pieces if is_trained]
        assert sorted(words_in(turns)) == sorted(writer.trained)
        assert set(writer.context) <= set(words_in(text for is_trained, text in pieces if not is_trained))
        ends = [*prompter.template.trained_ends, words.eos_token]
        assert [turn for turn in turns if not any(end in turn[-40:] for end in ends)] == []
    assert taken
