"""A run's `initial/` folder, which holds the objects that it started from."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pydantic
import transformers
from safetensors import SafetensorError
from safetensors.torch import save_file

from rollwise.config.config import Config
from rollwise.errors import RollwiseError, import_extra
from rollwise.integrations.objects.adapters import is_adapted, stock_of
from rollwise.integrations.objects.given import Objects
from rollwise.models.four_bit import sample_of
from rollwise.models.frozen import read_flags, trained_flags, write_flags
from rollwise.models.lora_start import WEIGHTS
from rollwise.models.original import Original, stock_tensors
from rollwise.models.saving import write_model
from rollwise.models.side_files import folder_of, read_side_files, without_tokenizer, write_side_files
from rollwise.models.sources import explained, load_config, model_in
from rollwise.models.tokenizers import load_tokenizer, loads_in_two_ways, model_class
from rollwise.runs.folder import RunFolder
from rollwise.storage.files import atomically, locked, remove
from rollwise.storage.records import read_record, write_json

FORMAT = 1


class _Origin(pydantic.BaseModel):
    name: str
    """Where the model was loaded from."""
    models: list[str]
    """The fingerprint of the model as it was given, and as the run has left it since."""
    tokenizer: str


class Initial:
    def __init__(self, run: Path) -> None:
        self._run = run.resolve()
        self._path = self._run / "initial"
        self._origin = self._path / "origin.json"

    def settings(self, config: Config, objects: Objects) -> Config:
        """The configuration that finds the objects here."""
        start = {"start": str(self._path / "adapter")} if is_adapted(objects.model) else {}
        return config.model_copy(
            update={"model": str(self._path / "model"), "lora": config.lora.model_copy(update=start)}
        )

    def name(self) -> str | None:
        """Where the model was loaded from, if the run was given objects."""
        return self._read().name if self._origin.exists() else None

    @contextmanager
    def holding(self, config: Config, objects: Objects) -> Iterator[None]:
        """Save the objects, or compare them with those of the run that is resumed. A refused run keeps no copy."""
        name = config.plain()["model"]
        origin = _Origin(
            name=name, models=[_model_fingerprint(objects, config)], tokenizer=_tokenizer_fingerprint(objects.tokenizer)
        )
        with locked(self._run):
            if self._has_run() and not config.resume:
                raise RollwiseError(f"{self._run} holds a run. Continue it with resume=True, or choose another `out`.")
            if self._path.exists() and not self._origin.exists():
                raise RollwiseError(f"{self._run} has initial, which a run would overwrite. Choose another `out`.")
            is_new = not (self._has_run() and self._origin.exists())
            if is_new:
                with atomically(self._path) as partial:
                    _save(objects, config, partial)
                    _write(origin, partial / self._origin.name)
            else:
                self._compare(origin)
                self._compare_frozen(objects.model)
        try:
            yield
        except Exception:
            with suppress(RollwiseError), locked(self._run):  # or another process is using them
                if is_new and not self._is_used():
                    remove(self._path)
            raise

    def accept(self, objects: Objects, config: Config) -> None:
        """The model has been given the run's result, and may still resume it."""
        origin = self._read()
        origin.models.append(_model_fingerprint(objects, config))
        _write(origin, self._origin)

    def _has_run(self) -> bool:
        return (self._run / "run.json").exists()

    def _is_used(self) -> bool:
        return self._has_run() and RunFolder(self._run).record()["config"]["model"] == str(self._path / "model")

    def _read(self) -> _Origin:
        return _Origin.model_validate(read_record(self._origin, FORMAT, _Origin))

    def _compare(self, given: _Origin) -> None:
        stored = self._read()
        if given.models[0] not in stored.models or given.tokenizer != stored.tokenizer:
            what = "model" if given.tokenizer == stored.tokenizer else "tokenizer"
            raise RollwiseError(
                f"Cannot resume {self._run}: it started from another {what}, which is in {self._path}. "
                "Undo that, or choose another `out`."
            )

    def _compare_frozen(self, model: Any) -> None:
        stored = read_flags(self._path / "model")
        if model is None or stored is None:
            return
        if changed := [name for name, flag in trained_flags(stock_of(model)).items() if flag != stored.get(name, flag)]:
            raise RollwiseError(
                f"Cannot resume {self._run}: other weights are frozen than at its start, {changed[0]} first. "
                "Undo that, or choose another `out`."
            )


def _write(origin: _Origin, path: Path) -> None:
    write_json(path, {"format": FORMAT, **origin.model_dump()})


def _save(objects: Objects, config: Config, folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    trust = config.engine.trust_remote_code
    model = _load(config.model, trust) if objects.model is None else objects.model
    side_files = _save_stock(stock_of(model), folder / "model", trust)
    if is_adapted(model):
        _save_adapter(model, folder / "adapter")
    if objects.model is not None and (is_adapted(model) or not config.lora.rank):
        write_flags(trained_flags(stock_of(model)), folder / "model")
    if objects.tokenizer is None:
        tokenizer = load_tokenizer(config.model, trust)
        write_side_files(side_files, folder / "model", tokenizer, tokenizer.chat_template)
        return
    for name, content in without_tokenizer(side_files, bool(objects.tokenizer.chat_template)).items():
        (folder / "model" / name).write_bytes(content)
    objects.tokenizer.save_pretrained(folder / "model")


def _save_stock(model: Any, folder: Path, trust_remote_code: bool) -> dict[str, bytes]:
    """As the checkpoint that it was loaded from, if that is at hand and still fits it. Returns its side files."""
    try:
        source = folder_of(model.name_or_path)
        config = load_config(str(source), trust_remote_code)
        side_files = read_side_files(model.name_or_path, source)
        original = Original.read(source, config, model) if _is_as_loaded(model, config) else None
    except (OSError, ValueError, RollwiseError, SafetensorError):
        side_files = {}
        original = None
    if original:
        write_model(model, original, folder, original.tensors(model), model.dtype)
    else:
        model.save_pretrained(folder, state_dict={name: own.detach() for name, own in stock_tensors(model).items()})
    return side_files


def _is_as_loaded(model: Any, config: Any) -> bool:
    """Whether it has the architecture of its checkpoint, from which no layers were cut."""
    own, stored = (each.get_text_config() for each in (model.config, config))
    is_alike = type(model.config) is type(config) or (loads_in_two_ways(config) and type(own) is type(stored))
    has_layers = getattr(own, "num_hidden_layers", None) == getattr(stored, "num_hidden_layers", None)
    return is_alike and has_layers and not model._hf_peft_config_loaded


def _load(name: str, trust_remote_code: bool) -> Any:
    """To lie beside a tokenizer that is not its own."""
    kind = model_class(load_config(name, trust_remote_code), pictures=True)
    with explained(name):
        return kind.from_pretrained(model_in(name), dtype="auto", trust_remote_code=trust_remote_code)


def _save_adapter(model: Any, folder: Path) -> None:
    peft = import_extra("peft", "lora")
    adapter = peft.get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
    model.active_peft_config.save_pretrained(folder)
    save_file({name: weight.contiguous() for name, weight in adapter.items()}, folder / WEIGHTS)


def _model_fingerprint(objects: Objects, config: Config) -> str:
    """Of a sample of every weight but `lora_A`, which peft draws anew each time that a program runs."""
    if objects.model is None:
        return config.model
    digest = hashlib.sha256()
    for name, weight in objects.model.named_parameters():
        if "lora_A" not in name:
            digest.update(sample_of(weight).float().numpy().tobytes())
    return digest.hexdigest()[:16]


def _tokenizer_fingerprint(reader: Any) -> str:
    """Of a tokenizer, or of a processor with its tokenizer."""
    if reader is None:
        return ""
    tokenizer = getattr(reader, "tokenizer", reader)
    pictures = reader.image_processor.to_json_string() if hasattr(reader, "image_processor") else None
    traits = [tokenizer.get_vocab(), tokenizer.eos_token, reader.chat_template, pictures]
    return hashlib.sha256(json.dumps(traits, sort_keys=True).encode()).hexdigest()[:16]
