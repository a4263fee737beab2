"""Tiny Llamas, warm-started on a generated task's example routes, for experiments that take a minute."""

import random
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from rollwise import Trainer
from rollwise.data.generated import generate
from rollwise.data.generated.lookup import NAMES

SPECIAL = ["<unk>", "<end>", "<go>"]
SIGNS = [" ", "\n", *"+-*/=", "make", "from", "to"]
QUIETLY = {"log.quiet": True, "engine.device": "cpu", "engine.kernels": "torch"}


def tokenizer(words, pattern):
    """One token for each of the words, into which the pattern cuts a text. Spaces are dropped."""
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate([*SPECIAL, *words])}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(" ", "removed"), pre_tokenizers.Split(Regex(pattern), "isolated")]
    )
    backend.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token="<unk>",
        eos_token="<end>",
        pad_token="<end>",
        extra_special_tokens=["<go>"],
        chat_template="{{ messages[-1].content }}<go>",
    )


def teach(words, texts, folder, steps, *, layers=2, width=64, batch=32, **changes):
    """Train a new model, by sft, on what follows <go> in the texts. `changes` are settings."""
    torch.manual_seed(0)
    shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(
        vocab_size=len(words), num_attention_heads=4, bos_token_id=None, eos_token_id=1, **shape
    )
    parts = (text.partition("<go>") for text in texts)
    rows = [{"prompt": prompt + go, "completion": completion} for prompt, go, completion in parts]
    optim = {"schedule": "cosine", "warmup": 0.3, "weight_decay": 0.01, "max_grad_norm": None}
    settings = {"steps": steps, "prompts": batch, "lr": 3e-3, "optim": optim, "chat.template": "none"} | changes
    with tempfile.TemporaryDirectory() as scratch:
        untrained = Path(scratch, "untrained")
        transformers.LlamaForCausalLM(config).save_pretrained(untrained)
        words.save_pretrained(untrained)
        result = Trainer(untrained, rows, method="sft", out=Path(scratch, "run"), **settings, **QUIETLY).train()
        shutil.copytree(
            result.model, folder, ignore=shutil.ignore_patterns("tokenizer*", "trained-by.json"), dirs_exist_ok=True
        )
    words.save_pretrained(folder)  # with its chat template


def warm_start(task, folder, steps, *, examples=10_000, numbers=160, unseen=(), **shape):
    """Returns the model's folder. It is trained only if it is not there yet, and never on the `unseen` problems."""
    if not Path(folder, "tokenizer.json").exists():
        barred = {problem.prompt for problem in unseen}
        texts = [
            f"{problem.prompt}<go>{problem.columns['example']}<end>"
            for seed in range(100, 100 + examples // 500)
            for problem in generate(f"{task},count=500,seed={seed}")
            if problem.prompt not in barred
        ]
        teach(tokenizer([*SIGNS, *map(str, range(numbers))], r"\d+|[a-z]+|\W"), texts, folder, steps, **shape)
    return str(folder)


def countdown(folder):
    """The bed of `countdown/study.yaml`: 0.19M weights that solve a quarter of the problems."""
    torch.set_num_threads(1)  # the weights depend on the number of threads
    unseen = generate("countdown,count=3072")
    warm_start("countdown", folder, 4000, layers=3, batch=64, examples=200_000, numbers=200, unseen=unseen)


def lookup(folder):
    """It knows Search-R1's protocol, but three times in four it guesses. It never sees the true digits."""
    rng = random.Random(0)
    texts = []
    for name in rng.choices(NAMES, k=10_000):
        digit = rng.randrange(10)
        search = f'<search>{name}</search>\n\n<information>Doc 1(Title: "{name}") {digit}</information>\n\n'
        answer = f"{search}<answer>{digit}" if rng.random() < 0.25 else "<answer>0"
        texts.append(f"find {name}<go>{answer}</answer>")
    tags = [f"<{slash}{tag}>" for tag in ("search", "information", "answer") for slash in ("", "/")]
    words = [*tags, "find", "Doc", "1(Title:", *'\n")0123456789', *sorted(set("".join(NAMES)))]
    teach(tokenizer(words, r"</?\w+>|find|Doc|1\(Title:|[\s\S]"), texts, folder, 600)
