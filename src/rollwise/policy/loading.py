"""Loading a model, by Hub name or from a folder."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    PROCESSOR_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
)

from rollwise.errors import RollwiseError, import_extra, suggest
from rollwise.ledger import Ledger
from rollwise.policy.check import enable_tree_attention
from rollwise.policy.drawing import Truncation
from rollwise.policy.flat_sampler import FlatSampler
from rollwise.policy.kernels import choose
from rollwise.policy.memory import choose_device, choose_dtype
from rollwise.policy.model import Policy
from rollwise.policy.sampler import Sampler
from rollwise.policy.settings import EngineSettings, LoraSettings
from rollwise.policy.tree_sampler import TreeSampler
from rollwise.policy.vision import TUNED, tower
from rollwise.tasks.problem import Problem
from rollwise.tasks.settings import VisionSettings
from rollwise.tasks.viewer import Viewer

log = logging.getLogger(__name__)

Pictures = Literal["none", "frozen", "trained"]  # whether there are any, and whether the tower learns from them


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    name = _model_in(name)
    source = name if (Path(name) / "tokenizer_config.json").exists() else base_of(name)
    with _explained(name):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
    if not tokenizer.encode("1 + 1", add_special_tokens=False):  # without its files, some come out empty
        raise RollwiseError(f"The tokenizer of {source} has no vocabulary. Copy the model's tokenizer files there.")
    return tokenizer


def load_reader(
    name: str, config: Any, problems: Sequence[Problem], settings: VisionSettings, trust_remote_code: bool = False
) -> tuple[Any, Viewer | None]:
    """The tokenizer; and where any of the problems has pictures, what shows them to the model."""
    tokenizer = load_tokenizer(name, trust_remote_code)
    first = next((problem for problem in problems if problem.pictures), None)
    if first and type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise RollwiseError(
            f"{first.where} has a picture, and {name} reads only text. "
            "Choose a vision model, or leave the pictures out with --dataset.pictures none."
        )
    if not first and (idle := settings.model_dump(exclude_defaults=True)):
        log.warning("vision.%s will have no effect, since no problem has a picture.", next(iter(idle)))
    if not _sees(config, bool(first)):
        return tokenizer, None
    processor = _load_processor(name, trust_remote_code)
    tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    return tokenizer, Viewer(processor, settings) if first else None


def _sees(config: Any, pictures: bool) -> bool:
    """Whether it loads as a vision model. Without pictures, one that can do without its tower does."""
    kind = type(config)
    return kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and (pictures or kind not in MODEL_FOR_CAUSAL_LM_MAPPING)


def model_class(config: Any, pictures: bool) -> Any:
    return AutoModelForImageTextToText if _sees(config, pictures) else AutoModelForCausalLM


def _load_processor(name: str, trust_remote_code: bool) -> Any:
    """Without its video half, which alone would need torchvision."""
    import_extra("PIL", "vision")
    name = _model_in(name)
    source = name if (Path(name) / "processor_config.json").exists() else base_of(name)
    with _explained(name):
        whole: Any = PROCESSOR_MAPPING[type(load_config(name, trust_remote_code))]
        parts = [part for part in whole.get_attributes() if part != "video_processor"]
        stills: Any = type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: parts)})
        return stills.from_pretrained(source, trust_remote_code=trust_remote_code)


def load_config(name: str, trust_remote_code: bool = False) -> Any:
    with _explained(name):
        return AutoConfig.from_pretrained(base_of(name), trust_remote_code=trust_remote_code)


def base_of(name: str) -> str:
    return _lineage(name)[0]


def _lineage(name: str) -> list[str]:
    """A whole model, and then the folders of the adapters that lie on it, of which `name` is the last."""
    names = [_model_in(name)]
    while (adapter := Path(names[0]) / "adapter_config.json").exists():
        base = _model_in(str(json.loads(adapter.read_text("utf-8"))["base_model_name_or_path"]))
        if base in names:
            raise RollwiseError(f"{adapter} names {base} as its base model, which is this adapter or lies on it.")
        names.insert(0, base)
    return names


def load_policy(
    name: str,
    settings: EngineSettings,
    lora: LoraSettings | None = None,
    stop_tokens: Sequence[str] = (),
    seed: int = 0,
    pictures: Pictures = "none",
) -> Policy:
    """Load a model to train; or, without `lora` settings, only to sample from."""
    if settings.threads:
        torch.set_num_threads(settings.threads)
    device = choose_device(settings)
    dtype = choose_dtype(settings, device)
    tokenizer = load_tokenizer(name, settings.trust_remote_code)
    extra_stops = [_token_id(tokenizer, token) for token in stop_tokens]

    trains_all = lora is not None and not lora.rank
    model = _load_model(name, torch.float32 if trains_all else dtype, pictures != "none", settings.trust_remote_code)
    processor = _load_processor(name, settings.trust_remote_code) if _sees(model.config, pictures != "none") else None
    frozen = tower(model) if processor and pictures != "trained" else []
    model.requires_grad_(trains_all)
    for module in frozen:
        module.requires_grad_(False)
    adapter = _add_adapter(model, lora, seed, frozen) if lora and lora.rank else None
    model.to(device).eval()  # always: dropout would part the learner from the sampler

    named = [model.generation_config.eos_token_id, getattr(model.config, "eos_token_id", None)]
    named += [tokenizer.eos_token_id, extra_stops]
    if processor:  # the stock model cannot read on after a placeholder that has no picture
        named += [getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video")]
    stop_ids = frozenset(i for ids in named if ids is not None for i in ([ids] if isinstance(ids, int) else ids))
    policy = Policy(model, tokenizer, stop_ids, dtype, settings, adapter, processor=processor)
    untuned = pictures != "none" and not policy.vision and f"pictures are packed only for {' and '.join(TUNED)}"
    if not settings.flat and (reason := untuned or enable_tree_attention(policy)):
        log.warning("%s takes the flat path, which is slower and shares no prefix: %s.", name, reason)
    policy.kernels = choose(policy)
    return policy


def sampler_for(policy: Policy, truncation: Truncation, ledger: Ledger) -> Sampler:
    return (FlatSampler if policy.flat else TreeSampler)(policy, truncation, ledger)


def _model_in(name: str) -> str:
    """A run folder stands for its final model."""
    folder = Path(name)
    if (folder / "model" / "config.json").exists() and not (folder / "config.json").exists():
        return str(folder / "model")
    if (folder / "state.json").exists() or (folder / "checkpoints").is_dir():
        raise RollwiseError(f"{name} holds no finished model. Make one with: rollwise export {name} --out DIR")
    return name


def _load_model(name: str, dtype: torch.dtype, pictures: bool, trust_remote_code: bool) -> Any:
    transformers.logging.disable_progress_bar()
    base, *adapters = _lineage(name)
    config = load_config(name, trust_remote_code)
    # Only the eager attention of transformers applies a soft cap.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    with _explained(name):
        loaded: Any = model_class(config, pictures).from_pretrained(
            base,
            dtype=dtype,
            attn_implementation="eager" if capped else None,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise RollwiseError(f"{base} lacks {len(missing)} of the weights of a language model, {missing[0]} first.")
    for folder in adapters:
        with _explained(folder):
            model = import_extra("peft", "lora").PeftModel.from_pretrained(model, folder).merge_and_unload()
        model.name_or_path = folder
        if (Path(folder) / "generation_config.json").exists():  # it may have been trained with more stop ids
            model.generation_config = GenerationConfig.from_pretrained(folder)
    return model


def _add_adapter(model: Any, lora: LoraSettings, seed: int, frozen: Sequence[torch.nn.Module]) -> Any:
    peft = import_extra("peft", "lora")
    named = [] if lora.modules == ["all-linear"] else lora.modules or []
    present = [f".{name}" for name, _ in model.named_modules()]
    for module in named:  # peft is content if any one of them matches
        if not any(name.endswith(f".{module}") for name in present):
            hint = suggest(module, {name.rpartition(".")[2] for name in present})
            raise RollwiseError(f"lora.modules does not fit this model: it has no '{module}'.{hint}")
    barred = [name for name, module in model.named_modules() if module in frozen]
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=named or "all-linear",
        exclude_modules=barred or None,
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        try:
            adapter = peft.get_peft_model(model, config)
        except ValueError as error:
            raise RollwiseError(f"lora.modules does not fit this model: {error}") from error
    if hasattr(model.get_output_embeddings(), "base_layer"):
        raise RollwiseError("lora.modules names the output head, which cannot take an adapter. Leave it out.")
    return adapter


def _token_id(tokenizer: Any, token: str) -> int:
    ids = tokenizer.encode(token, add_special_tokens=False)
    if len(ids) != 1:
        raise RollwiseError(f"sampling.stop_tokens: {token!r} is {len(ids)} tokens of this model, not one.")
    return int(ids[0])


@contextmanager
def _explained(name: str) -> Iterator[None]:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise RollwiseError(f"There is no model folder {name}.")
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise RollwiseError(f"{name} comes with its own code. To run it, set engine.trust_remote_code.") from error
        cause = str(error).strip().splitlines()[0]
        raise RollwiseError(f"Cannot load the model '{name}' from a folder or from the Hub: {cause}") from error
