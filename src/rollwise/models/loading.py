"""Loading a stock model, with its adapter and its stop tokens."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import transformers

from rollwise.errors import RollwiseError
from rollwise.models.adapter_names import is_adapters
from rollwise.models.four_bit import quantise, sample_of
from rollwise.models.frozen import keep_frozen
from rollwise.models.loaded import LoadedModel
from rollwise.models.lora import add_adapter
from rollwise.models.memory import choose_device, choose_dtype
from rollwise.models.merging import changes_more_than, merge_folder
from rollwise.models.original import Original
from rollwise.models.settings import EngineSettings, LoraSettings
from rollwise.models.side_files import folder_of, read_side_files
from rollwise.models.sources import explained, lineage, load_config
from rollwise.models.token_rows import indistinct
from rollwise.models.tokenizers import model_class, sees
from rollwise.models.vision import tower
from rollwise.models.vocabulary import check_known

Pictures = Literal["none", "frozen", "trained"]  # whether there are any, and whether the tower learns from them

HOST = torch.device("cpu")
_DEQUANTISED = ("fp8", "mxfp4")  # as they load: a GPU would keep their codes, which cannot learn


@dataclass(frozen=True)
class ControlIds:
    """The tokens that matter to a run, beyond those that the model's own files name."""

    turn_ends: Collection[int] = ()
    stops: Collection[int] = ()
    """Others that end an answer."""
    taught: Collection[int] = ()
    """The control tokens that supervised rows have the model write."""


def load_stock(
    name: str,
    tokenizer: Any,
    processor: Any,
    settings: EngineSettings,
    lora: LoraSettings | None,
    ids: ControlIds,
    seed: int,
    pictures: Pictures,
) -> LoadedModel:
    if settings.threads:
        torch.set_num_threads(settings.threads)
    device = choose_device(settings)
    if device.type == "cuda" and device.index is not None:  # graphs are captured on the current one
        torch.cuda.set_device(device)
    config = load_config(name, settings.trust_remote_code)
    dtype = choose_dtype(settings, device, config)
    if lora and _quantisation(config).get("quant_method") not in (None, *_DEQUANTISED):
        raise RollwiseError(
            f"{name} is stored in quantised form, and a trained model could not be saved from it. "
            "Name the unquantised model, with lora.rank and lora.four_bit to hold it in four bits."
        )

    trains_all = lora is not None and not lora.rank
    four_bit = bool(lora and lora.rank and lora.four_bit)
    # Its codes and its fingerprint are taken before any rounding that depends on the device.
    is_rounded = four_bit or (dtype == torch.float16 and not trains_all)
    if is_rounded:
        precision = torch.bfloat16 if four_bit else config.dtype or torch.float32
    else:
        precision = torch.float32 if trains_all else dtype
    model = load_model(name, precision, HOST if four_bit else device, pictures != "none", settings.trust_remote_code)
    original, side_files = _source_of(model, name, settings.trust_remote_code)
    can_see = sees(original.config, pictures != "none")
    frozen = tower(model) if can_see and pictures != "trained" else []
    model.requires_grad_(trains_all)
    for module in frozen:
        module.requires_grad_(False)
    check_known(model, tokenizer, max(ids.taught, default=0))
    own_stops = _ids_in([model.generation_config.eos_token_id, getattr(model.config, "eos_token_id", None)])
    adapter = None
    if lora and lora.rank:
        new_ends = set(ids.turn_ends).intersection(ids.taught) - own_stops
        adapter = add_adapter(model, lora, seed, frozen, new_ends | indistinct(model, ids.taught))
    if lora:
        keep_frozen(model, name)
    unrounded = {key: sample_of(weight) for key, weight in model.named_parameters()} if is_rounded else {}
    if four_bit:
        quantise(model, device, dtype)
    if is_rounded:
        _round(model, precision, dtype)
    model.to(device).eval()  # always: dropout would part the learner from the sampler

    named = [own_stops, tokenizer.eos_token_id, ids.turn_ends, ids.stops]
    if can_see:  # the stock model cannot read on after a placeholder that has no picture
        named += [getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video")]
    return LoadedModel(
        model,
        tokenizer,
        _ids_in(named),
        dtype,
        settings,
        adapter,
        processor=processor,
        has_tower=can_see or hasattr(model.config, "text_config"),
        original=original,
        side_files=side_files,
        unrounded=unrounded,
        own_attention=model.config.get_text_config()._attn_implementation,
    )


def outline(model_config: Any, pictures: bool, trust_remote_code: bool = False) -> Any:
    """A model whose weights have only shapes."""
    with torch.device("meta"):
        return model_class(model_config, pictures).from_config(model_config, trust_remote_code=trust_remote_code)


def load_model(name: str, dtype: torch.dtype, device: torch.device, pictures: bool, trust_remote_code: bool) -> Any:
    """Each tensor goes from its file to the device, so the host never holds the whole of a GPU's model."""
    transformers.logging.disable_progress_bar()
    base, *adapters = lineage(name)
    config = load_config(name, trust_remote_code)
    # Only the eager attention of transformers applies a soft cap.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    quantisation = _quantisation(config)
    if is_coded := quantisation.get("quant_method") in _DEQUANTISED:
        quantisation["dequantize"] = True
    with explained(name):
        loaded: Any = model_class(config, pictures).from_pretrained(
            base,
            config=config if is_coded else None,
            dtype=dtype,
            device_map=HOST if adapters else device,  # merged on the host, they round alike on every machine
            attn_implementation="eager" if capped else None,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise RollwiseError(f"{base} lacks {len(missing)} of the weights of a language model, {missing[0]} first.")
    for weight in model.parameters() if is_coded else ():  # transformers 5.17 leaves the others as they were stored
        weight.data = weight.data.to(dtype)
    for folder in adapters:
        model = merge_folder(model, folder)
    return model.to(device)


def _quantisation(config: Any) -> dict[str, Any]:
    return getattr(config, "quantization_config", None) or {}


def _round(model: Any, loaded: torch.dtype, dtype: torch.dtype) -> None:
    """An adapter stays in float32, and so do buffers such as the rotary frequencies."""
    weights = [weight for name, weight in model.named_parameters() if weight.dtype == loaded and not is_adapters(name)]
    for tensor in (*weights, *(buffer for buffer in model.buffers() if buffer.dtype == torch.bfloat16)):
        tensor.data = tensor.data.to(dtype)


def _source_of(model: Any, name: str, trust_remote_code: bool) -> tuple[Original, dict[str, bytes]]:
    """All that saving needs of the model's files. They are read now, since they may be gone by then."""
    base, *adapters = lineage(name)
    config = load_config(name, trust_remote_code)
    with explained(name):
        folder = folder_of(base)
        original = Original.read(folder, config, model)
        side_files = read_side_files(base, folder, adapters)
    if type(model.config) is not type(config) and any(changes_more_than(model, each) for each in adapters):
        whole = load_model(name, torch.float32, HOST, True, trust_remote_code)
        merged = Original.read(folder, config, whole).tensors(whole)
        original = replace(original, rest={key: tensor for key, tensor in merged if key in original.rest})
    return original, side_files


def _ids_in(named: Sequence[int | Collection[int] | None]) -> frozenset[int]:
    return frozenset(i for ids in named if ids is not None for i in ([ids] if isinstance(ids, int) else ids))
