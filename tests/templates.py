"""The families' real chat templates, each on a tokenizer of bytes in which the template's marks are control tokens."""

import functools
import re
from importlib.resources import files
from pathlib import Path

import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollwise.data.load import load_problems
from rollwise.data.prompts import Prompter
from rollwise.data.settings import ChatSettings, DataSettings
from rollwise.rollout.demonstrations import DemonstrationEncoder

IN_TRL = sorted(
    file.name.removesuffix(".jinja")
    for file in (files("trl") / "chat_templates").iterdir()
    if file.name.endswith(".jinja") and "training" not in file.name
)
# The first lays calls out as Mistral did before Small 3.2, and like it has the system prompt only until the answer.
OURS = {
    "listed_calls": (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
        "{% if tools and loop.first %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}[INST]"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]"
        "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }} {{ m.tool_call_id }}[/TOOL_RESULTS]"
        "{% elif m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}{{ dict(c.function, id=c.id) | tojson }}"
        "{{ ', ' if not loop.last }}{% endfor %}]{{ eos_token }}{% else %}{{ m.content + eos_token }}{% endif %}"
        "{% endfor %}"
    ),
    "own_tags": (
        "{{ tools | tojson if tools }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% for c in m.tool_calls %}<run>{{ c.function | tojson }}</run>{% endfor %}<|stop|>{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt }}"
    ),
}
# These must take every conversation that has only what is listed. Any other may refuse, but never lose.
TAKES = {
    "qwen2_5": "system calls several beside",
    "qwen3": "system calls several beside reasoning",
    "qwen3_6": "system calls several beside reasoning",
    "gemma4_v10": "system calls several beside reasoning",
    "gptoss": "system calls reasoning",
    "olmo3_instruct_v3": "system calls several beside",
    "lfm2": "system calls several beside",
    "lfm2_2_5_v4": "system calls several beside reasoning",
    "smollm3": "system calls several beside reasoning",
    "glm4moe": "system calls several beside reasoning",
    "glm5_3": "system calls several beside reasoning",
    "mistral_medium_3_5_v2": "system calls several beside reasoning",
    "mistral_medium_3_5": "system calls several beside reasoning",
    "nemotron_3_nano": "system calls several beside reasoning",
    "llama3_2": "system calls",
    "smollm2": "system",
    "gemma3": "system",
    "phi4": "system",
}
_WITH_TOOLS = (
    "qwen2_5 qwen3 qwen3_coder qwen3_5_nothink qwen3_6 llama3_1 llama3_2 gemma4 gemma4_v2 gemma4_v10 gptoss "
    "olmo3_instruct_v3 lfm2 lfm2_v2 lfm2_v3 lfm2_2_5_v3 lfm2_2_5_v4 smollm3 glm4moe glm4_7 glm5_3 mistral_medium_3_5 "
    "mistral_large_4_v2 listed_calls nemotron_3_nano laguna_v4 own_tags"
)
WITH_TOOLS = _WITH_TOOLS.split()
_MARKS = r"""<[|｜][\w"▁]+[|｜]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</assistant>"""  # noqa: RUF001


def source(family):
    if family == "smollm3":
        return Path(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja")).read_text("utf-8")
    return OURS.get(family) or (files("trl") / f"chat_templates/{family}.jinja").read_text("utf-8")


@functools.cache
def tokenizer(family):
    template = source(family)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|bos|>",
        eos_token="<|eos|>",
        extra_special_tokens=sorted(set(re.findall(_MARKS, template))),
        chat_template=template,
    )
    words.add_tokens(["<think>", "</think>"])
    return words


def pieces(words, rows, chat=None, **dataset):
    """For each row, its texts and whether each carries a loss."""
    settings = DataSettings(**dataset)
    encoder = DemonstrationEncoder(Prompter(words, None, chat or ChatSettings()))
    return [encoder.encode(problem, settings).texts(words) for problem in load_problems(rows, settings)]


def trained(words, row, chat=None, **dataset):
    return [text for is_trained, text in pieces(words, [row], chat, **dataset)[0] if is_trained]
