"""From TRL's `GRPOConfig` to settings. Every field is translated, or named: none is passed over in silence."""

import dataclasses
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from rollwise.algorithms.registry import defaults_of
from rollwise.config.config import Config
from rollwise.config.run import LogSettings
from rollwise.errors import RollwiseError
from rollwise.settings import kinds
from rollwise.settings.keys import dotted

log = logging.getLogger(__name__)

Translated = dict[str, Any]  # settings under dotted keys

# What `GRPOTrainer` does without a configuration, where rollwise would do otherwise.
_DEFAULTS = {
    "prompts": 1,
    "seed": 42,
    "lr": 1e-6,
    "stop.epochs": 3,
    "optim.schedule": "linear",
    "credit.average": "token",
    "loss.router_aux": "model",
    "checkpoint_every": 500,
    "checkpoint.keep": None,
}
_LENGTHS = {"steps", "stop.epochs"}
_FOREIGN = {
    "environment_factory": "give it as agent.factory",
    "optimizers": "the optimiser is AdamW, under optim.*",
    "quantization_config": "give lora.four_bit",
    "reward_processing_classes": "a reward is a function, so call the reward model in one",
    "rollout_func": "write an algorithm with its own `grow`",
}
_RENAMED = {
    "beta": "loss.kl",
    "chat_template_kwargs": "chat.args",
    "delta": "loss.dual_clip",
    "learning_rate": "lr",
    "num_generations": "samples",
    "num_iterations": "optim.passes",
    "reward_weights": "rewards.weights",
    "seed": "seed",
    "shuffle_dataset": "order.shuffle",
    "temperature": "sampling.temperature",
    "top_p": "sampling.top_p",
    "trust_remote_code": "engine.trust_remote_code",
    "weight_decay": "optim.weight_decay",
}
_AVERAGES = {
    "grpo": "sequence",
    "dapo": "token",
    "bnpo": "token",
    "cispo": "token",
    "dr_grpo": "constant",
    "luspo": "sum",
}
_SCHEDULES = {"linear": "linear", "cosine": "cosine", "constant": "constant", "constant_with_warmup": "constant"}
# TRL fills these in itself, or derives the generation batch from them; or rollwise does what they ask in any case.
_SETTLED = """accelerator_config activation_checkpointing gradient_checkpointing dataloader_pin_memory disable_dropout
    do_eval do_train eval_on_start local_rank pad_to_multiple_of per_device_train_batch_size remove_unused_columns
    greater_is_better load_best_model_at_end metric_for_best_model"""
# These concern speed, memory, logs and files. They leave the objective as it is.
_INCIDENTAL = """*_checkpointing_kwargs *liger* *_full_eval batch_eval_metrics cache_implementation
    cast_lm_head_to_fp32 data_seed dataloader_* ddp_* debug deepspeed disable_tqdm ds3_* enable_jit_checkpoint eval_*
    fsdp* full_determinism hub_* include_* log_* logging_* num_completions_*
    num_generations_eval parallelism_config per_device_eval_* project run_name save_* skip_memory_metrics tf32 torch_*
    trackio_* transformers_* use_cache use_transformers_* use_vllm vllm_*"""


def translate_call(
    args: Any, train_dataset: Any, eval_dataset: Any, peft_config: Any, tools: Any, own: Mapping[str, Any]
) -> Translated:
    """The settings that `GRPOTrainer`'s arguments of these names stand for, and over them the user's `own`."""
    if foreign := [name for name in _FOREIGN if own.get(name) is not None]:
        raise RollwiseError(f"rollwise cannot honour GRPOTrainer's {foreign[0]}: {_FOREIGN[foreign[0]]}.")
    evaluated = eval_dataset is not None
    is_rows = isinstance(train_dataset, Sized) and not isinstance(train_dataset, str | Mapping)
    rows = len(train_dataset) if is_rows else None
    settings = dict(_DEFAULTS) if args is None else _translate(args, evaluated, rows)
    parts = (part.get("data") if isinstance(part, dict) else part for part in (own.get("mixture") or {}).values())
    if any(map(_has_text_prompts, [train_dataset, *parts])) and "chat.template" not in dotted(Config, own):
        settings["chat.template"] = "none"  # text prompts go in raw, as in TRL
        settings.pop("chat.args", None)
    if tools and "agent.turns" not in settings:
        log.warning("TRL lets an episode call tools without end. Here agent.turns limits it.")
    settings |= _given({"eval.data": eval_dataset, "lora": peft_config, "agent.tools": tools})
    if dotted(Config, own).keys() & _LENGTHS:  # or the shorter one would end the run
        settings = {key: value for key, value in settings.items() if key not in _LENGTHS}
    if "method" in own:
        settings = _under_method(settings, own["method"])
    return settings | {name: value for name, value in own.items() if name not in _FOREIGN}


def _under_method(settings: Translated, method: Any) -> Translated:
    """The method's own defaults go over the translated loss, which would otherwise undo it."""
    if settings.get("method") == "cispo" and method != "cispo":
        raise RollwiseError("loss_type='cispo' is a method of its own. Give either that or a method.")
    defaults = defaults_of(method, Config)
    if replaced := [f"{key} = {value}" for key, value in defaults.items() if settings.get(key, value) != value]:
        log.warning("The method goes over the GRPOConfig with %s.", ", ".join(replaced))
    return settings | defaults


def _translate(args: Any, evaluated: bool, rows: int | None) -> Translated:
    if "GRPOConfig" not in (kind.__name__ for kind in type(args).__mro__):
        raise RollwiseError(f"args should be a trl.GRPOConfig, not a {type(args).__name__}.")
    reader = _Reader(args)
    settings = {key: reader[name] for name, key in _RENAMED.items()}
    settings |= _loss(reader) | _optimiser(reader) | _sampling(reader) | _machine(reader) | _outputs(reader)
    settings |= _batch(reader)
    updates = settings["optim.mini_batches"] * settings["optim.passes"]
    settings |= _length(reader, updates) | _evaluations(reader, updates, evaluated)
    steps_per_epoch = rows / settings["prompts"] if rows else None
    settings["checkpoint_every"] = _steps_between_saves(reader, updates, steps_per_epoch)
    limits = {"optim.max_grad_norm": reader["max_grad_norm"] or None}  # here None is no limit, and not the default
    limits |= _checkpoints_kept(reader)
    reader.conclude()
    return _given(settings) | limits


class _Reader:
    """Notes which fields were read, so that the others can be named."""

    def __init__(self, args: Any) -> None:
        self._args = args
        self._read = set(_SETTLED.split())
        self._refused: list[str] = []
        self._inexact: list[str] = []

    def __getitem__(self, name: str) -> Any:
        """None for a field that this version of TRL lacks."""
        self._read.add(name)
        value = getattr(self._args, name, None)
        return getattr(value, "value", value)  # of an enum

    def choose(self, name: str, choices: Mapping[Any, str]) -> str | None:
        if self[name] not in choices:
            self.refuse(name, f"it can be {', '.join(choices)}")
        return choices.get(self[name])

    def refuse(self, name: str, reason: str) -> None:
        self._refused.append(f"{self._shown(name)}: {reason}")

    def differs(self, name: str, how: str) -> None:
        self._inexact.append(f"{self._shown(name)}: {how}")

    def conclude(self) -> None:
        fields = dataclasses.fields(self._args)
        unread = [field.name for field in fields if field.name not in self._read and self._is_changed(field)]
        idle = [name for name in unread if any(fnmatch(name, pattern) for pattern in _INCIDENTAL.split())]
        for name in (name for name in unread if name not in idle):
            self.refuse(name, "there is no such setting")
        if self._refused:
            raise RollwiseError(
                _listing("rollwise cannot honour these. Take them out of the GRPOConfig", self._refused)
            )
        if self._inexact:
            log.warning("%s", _listing("Of the GRPOConfig, these are honoured with a difference", self._inexact))
        if idle:
            log.warning("Of the GRPOConfig, these have no effect: %s.", ", ".join(idle))  # a value may be a token

    def _is_changed(self, field: dataclasses.Field[Any]) -> bool:
        default = field.default_factory() if callable(field.default_factory) else field.default
        value = getattr(self._args, field.name)
        return bool((value or default) and value != default)

    def _shown(self, name: str) -> str:
        return f"{name}={self[name]!r:.60}"


def _loss(reader: _Reader) -> Translated:
    ratio = reader.choose("importance_sampling_level", {"token": "token", "sequence": "sequence"})
    low = reader["epsilon"]
    high = low if reader["epsilon_high"] is None else reader["epsilon_high"]
    if reader["loss_type"] == "cispo":
        clip = {"method": "cispo", "loss.clip_high": high - 1}
        if high <= 1:
            reader.refuse("epsilon_high", "for cispo it is the cap on the ratio, which must be above 1")
    else:
        clip = {"method": "gspo" if ratio == "sequence" else "grpo", "loss.clip_low": low, "loss.clip_high": high}
    if reader["loss_type"] == "bnpo":
        reader.differs("loss_type", "the mean is over all tokens of an update, and not of each micro-batch")
    if reader["use_bias_correction_kl"] and reader["beta"]:
        reader.differs("use_bias_correction_kl", "the KL term is not multiplied by the importance ratio")
    if reader["mask_truncated_completions"]:
        reader.differs("mask_truncated_completions", "an answer that is cut off also leaves its group's mean")
    return clip | {
        "loss.ratio": ratio,
        "loss.router_aux": "model" if reader["router_aux_loss_coef"] is None else reader["router_aux_loss_coef"],
        "credit.average": reader.choose("loss_type", _AVERAGES),
        "credit.rule": reader.choose("scale_rewards", {"group": "standard", "none": "centred"}),
        "rewards.truncated": "drop" if reader["mask_truncated_completions"] else None,
    }


def _optimiser(reader: _Reader) -> Translated:
    if not reader["optim"].startswith(("adamw", "paged_adamw")):
        reader.refuse("optim", "the optimiser is AdamW")
    elif reader["optim"] not in ("adamw_torch", "adamw_torch_fused"):
        reader.differs("optim", "the optimiser is PyTorch's AdamW, with its state in float32")
    if reader["weight_decay"]:
        reader.differs("weight_decay", "norms and biases decay too")
    return {
        "optim.schedule": reader.choose("lr_scheduler_type", _SCHEDULES),
        "optim.betas": (reader["adam_beta1"], reader["adam_beta2"]),
    }


def _sampling(reader: _Reader) -> Translated:
    if reader["max_completion_length"] is None:
        reader.refuse("max_completion_length", "an answer needs a limit")
    if reader["vllm_structured_outputs_regex"]:
        reader.refuse("vllm_structured_outputs_regex", "sampling is not constrained")
    for name, is_set in (("top_k", reader["top_k"]), ("top_p", reader["top_p"] < 1)):
        if is_set:
            reader.differs(name, "the learner's log-probs are also renormalised over the tokens that could be drawn")
    calls = reader["max_tool_calling_iterations"]
    return {
        "max_tokens": reader["max_completion_length"],
        "sampling.top_k": reader["top_k"] or None,
        "agent.turns": None if calls is None else calls + 1,
    }


def _machine(reader: _Reader) -> Translated:
    loading = reader["model_init_kwargs"] or {}
    if loading.keys() - {"attn_implementation", "device_map", "dtype", "torch_dtype", "use_cache", "use_kernels"}:
        reader.refuse("model_init_kwargs", "load the model yourself, and give that")
    elif loading:
        reader.differs("model_init_kwargs", "engine.* decides how the model runs")
    if reader["fp16"]:
        reader.differs("fp16", "half precision is float16 only on a card without bfloat16")
    return {
        "engine.device": "cpu" if reader["use_cpu"] else None,
        "engine.dtype": None if reader["bf16"] or reader["fp16"] else "float32",
    }


def _outputs(reader: _Reader) -> Translated:
    known = set(kinds(LogSettings.model_fields["to"].annotation))
    if unknown := [name for name in reader["report_to"] if name not in known]:
        reader.differs("report_to", f"nothing goes to {', '.join(unknown)}")
    folder = str(reader["output_dir"])
    settings = {
        "out": None if folder == "trainer_output" else folder,  # TRL's stand-in for none
        "log.to": [name for name in reader["report_to"] if name in known],
    }
    if reader["push_to_hub"]:
        if reader["hub_revision"]:
            reader.refuse("hub_revision", "the model is pushed to the main branch")
        repo = reader["hub_model_id"] or Path(folder).absolute().name
        settings |= {"hub.repo": repo, "hub.private": reader["hub_private_repo"]}
        reader.differs("push_to_hub", "only the final model is pushed, and privately unless hub_private_repo is False")
    return settings


def _batch(reader: _Reader) -> Translated:
    """TRL cuts a generation batch into `steps_per_generation` parts, and an update accumulates some of them."""
    prompts = reader["generation_batch_size"] // reader["num_generations"]
    parts = reader["steps_per_generation"]
    accumulated = reader["gradient_accumulation_steps"]
    if accumulated % parts == 0 and (accumulated == parts or reader["num_iterations"] == 1):
        return {"prompts": prompts * accumulated // parts, "optim.mini_batches": 1}
    mini_batches = max(parts // accumulated, 1)
    if parts % accumulated or mini_batches > prompts:
        reader.refuse("steps_per_generation", "each update must take an equal share, of one prompt or more")
    else:
        reader.differs("steps_per_generation", "a mini-batch holds whole groups, where TRL's mixes their answers")
    return {"prompts": prompts, "optim.mini_batches": mini_batches}


def _length(reader: _Reader, updates: int) -> Translated:
    """TRL's steps are updates. Here a step is a rollout with all its `updates`."""
    length = {"stop.epochs": reader["num_train_epochs"]}
    if reader["max_steps"] > 0:
        length = {"steps": math.ceil(reader["max_steps"] / updates)}
        if reader["max_steps"] % updates:
            reader.differs("max_steps", f"it is rounded up to whole rollouts, of {updates} updates each")
    warmup = reader["warmup_steps"]
    if not warmup or reader["lr_scheduler_type"] == "constant":  # which has none, whatever it is told
        return length
    return length | ({"optim.warmup": warmup} if warmup < 1 else {"optim.warmup_steps": math.ceil(warmup / updates)})


def _checkpoints_kept(reader: _Reader) -> Translated:
    """Without a limit above zero TRL keeps all that it saves."""
    limit = reader["save_total_limit"]
    if limit and limit > 0:
        return {"checkpoint.keep": limit}
    return {} if reader["save_strategy"] == "no" else {"checkpoint.keep": None}


def _steps_between_saves(reader: _Reader, updates: int, steps_per_epoch: float | None) -> int | None:
    """A `save_steps` below 1 is a share of the run."""
    strategy = reader["save_strategy"]
    every: float = reader["save_steps"]
    most_updates: int = reader["max_steps"]
    epochs: float = reader["num_train_epochs"]
    if strategy == "steps" and every >= 1:
        return math.ceil(every / updates)
    if strategy == "steps" and most_updates > 0:
        return math.ceil(every * most_updates / updates)
    if strategy == "steps" and steps_per_epoch:
        return math.ceil(every * epochs * steps_per_epoch)
    if strategy == "epoch" and steps_per_epoch:
        return math.ceil(steps_per_epoch)
    reader.differs("save_steps" if strategy == "steps" else "save_strategy", "checkpoints come by time, and at the end")
    return None


def _evaluations(reader: _Reader, updates: int, evaluated: bool) -> Translated:
    settings: Translated = {}
    if not evaluated:
        return settings
    reader.differs("eval_strategy", "evaluation is greedy, and also comes at the start and the end")
    if reader["eval_strategy"] == "steps" and reader["eval_steps"] >= 1:
        settings["eval.every"] = math.ceil(reader["eval_steps"] / updates)
    elif reader["eval_strategy"] == "steps":
        settings["eval.points"] = round(1 / reader["eval_steps"])
    elif reader["eval_strategy"] == "epoch" and reader["max_steps"] <= 0:
        settings["eval.points"] = math.ceil(reader["num_train_epochs"])
    return settings


def _has_text_prompts(dataset: Any) -> bool:
    if isinstance(dataset, Iterator) or not isinstance(dataset, Iterable):  # a look would use up its first row
        return False
    first = next(iter(dataset), None)
    return isinstance(first, Mapping) and isinstance(first.get("prompt"), str)


def _given(settings: Translated) -> Translated:
    return {key: value for key, value in settings.items() if value is not None}


def _listing(heading: str, items: Iterable[str]) -> str:
    return "\n  ".join([f"{heading}:", *items])
