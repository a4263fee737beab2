"""A tiny Llama, warm-started on a generated task's example routes, for experiments that take a minute."""

import random
from pathlib import Path

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from rollwise.tasks.generated import generate

WORDS = ["<unk>", "<end>", "<go>", " ", "\n", *"+-*/=", "make", "from", "to", *map(str, range(160))]


def tokenizer():
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<unk>"))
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


def warm_start(task, folder, steps):
    """Returns the model's folder. It is trained only if it is not there yet."""
    if Path(folder, "tokenizer.json").exists():
        return str(folder)
    torch.manual_seed(0)
    rng, words = random.Random(0), tokenizer()
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), bos_token_id=None, eos_token_id=1, **shape)
    model = transformers.LlamaForCausalLM(config)
    texts = [
        f"{problem.prompt}<go>{problem.columns['example']}<end>"
        for seed in range(100, 120)
        for problem in generate(f"{task},count=500,seed={seed}")
    ]
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for _ in range(steps):
        batch = words(rng.sample(texts, 32), padding=True, return_tensors="pt")
        ids = batch.input_ids
        answered = (ids == WORDS.index("<go>")).cumsum(1).roll(1, 1).bool() & batch.attention_mask.bool()
        model(ids, labels=ids.where(answered, -100)).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)
