"""Tiny Llamas, warm-started on a generated task's example routes, for experiments that take a minute."""

import random
from pathlib import Path

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from rollwise.tasks.generated import generate

SIGNS = ["<unk>", "<end>", "<go>", " ", "\n", *"+-*/=", "make", "from", "to"]


def tokenizer(numbers):
    """One token for each sign, and for each number below `numbers`."""
    words = [*SIGNS, *map(str, range(numbers))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(" ", "removed"), pre_tokenizers.Split(Regex(r"\d+|[a-z]+|\W"), "isolated")]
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


def warm_start(task, folder, steps, *, layers=2, width=64, batch=32, examples=10_000, numbers=160, unseen=()):
    """Returns the model's folder. It is trained only if it is not there yet, and never on the `unseen` problems."""
    if Path(folder, "tokenizer.json").exists():
        return str(folder)
    torch.manual_seed(0)
    rng, words, barred = random.Random(0), tokenizer(numbers), {problem.prompt for problem in unseen}
    shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(
        vocab_size=len(words), num_attention_heads=4, bos_token_id=None, eos_token_id=1, **shape
    )
    model = transformers.LlamaForCausalLM(config)
    texts = [
        f"{problem.prompt}<go>{problem.columns['example']}<end>"
        for seed in range(100, 100 + examples // 500)
        for problem in generate(f"{task},count=500,seed={seed}")
        if problem.prompt not in barred
    ]
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for _ in range(steps):
        encoded = words(rng.sample(texts, batch), padding=True, return_tensors="pt")
        ids = encoded.input_ids
        answered = (ids == SIGNS.index("<go>")).cumsum(1).roll(1, 1).bool() & encoded.attention_mask.bool()
        model(ids, labels=ids.where(answered, -100)).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def countdown(folder):
    """The bed of `countdown/study.yaml`: 0.19M weights that solve a quarter of the problems."""
    torch.set_num_threads(1)  # the weights depend on the number of threads
    unseen = generate("countdown,count=3072")
    warm_start("countdown", folder, 4000, layers=3, batch=64, examples=200_000, numbers=200, unseen=unseen)
