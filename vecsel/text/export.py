"""Exports a model for the CPU once, checks it against the original, and keeps it in the cache."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from vecsel.cache import cache_folder
from vecsel.devices import pick_device
from vecsel.progress import run_with_clock
from vecsel.simd.building import AVX2_ONLY
from vecsel.text.compiled import (
    CompiledModel,
    CompiledPairModel,
    CompiledTokenModel,
    import_openvino,
)
from vecsel.text.probes import encoder_check, quantized_check, reranker_check, token_check
from vecsel.text.quantized import QuantizedModel, fastest_bits
from vecsel.text.reference import (
    FINGERPRINT_PAIR,
    ReferenceModel,
    ReferencePairModel,
    ReferenceTokenModel,
    quietly,
)

_EXPORT_VERSION = 11
_log = logging.getLogger("vecsel")


class _Kind(NamedTuple):
    reference: Any
    compiled: Any
    check: Callable[[Any], Callable[[Any], bool]]
    inputs: tuple[str, ...]
    output: str


_ENCODER = _Kind(ReferenceModel, CompiledModel, encoder_check, ("input_ids",), "sentence_embedding")
_RERANKER = _Kind(
    ReferencePairModel, CompiledPairModel, reranker_check, ("input_ids", "token_type_ids"), "scores"
)
_TOKENS = _Kind(
    ReferenceTokenModel, CompiledTokenModel, token_check, ("input_ids",), "token_embeddings"
)
_QUANTIZED = _Kind(ReferenceModel, QuantizedModel, encoder_check, (), "quantized")


def _runtime(kind: _Kind) -> list[Any]:
    if kind is _QUANTIZED:
        return [*fastest_bits(), AVX2_ONLY]  # machines that share a cache round differently
    openvino = import_openvino()
    return [openvino.__version__, openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")]


def _folder(kind: _Kind, name: str) -> Path:
    # The name may come from a stranger's index, so list only a folder that holds a model.
    is_folder = any(Path(name, file).is_file() for file in ("config.json", "modules.json"))
    files = sorted(Path(name).rglob("*")) if is_folder else []
    stamps = [
        (str(path), path.stat().st_size, path.stat().st_mtime_ns)
        for path in files
        if path.is_file()
    ]
    key = repr([_EXPORT_VERSION, kind.output, name, stamps, *_runtime(kind)])
    return cache_folder() / "models" / hashlib.sha256(key.encode()).hexdigest()[:24]


def _convert(kind: _Kind, model: Any, folder: Path, *, packed: bool) -> None:
    from vecsel.text.tracing import Packed, Unpadded  # imports torch

    openvino = import_openvino()
    from openvino.tools.ovc.logger import get_logger_state, restore_logger_state

    traced = (Packed if packed else Unpadded)(model, kind.inputs, kind.output).eval()
    # They tell what a trace may get wrong, which the probes check.
    with quietly(), warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as after:
        # A conversion that fails would leave the program's root logger silenced.
        after.callback(restore_logger_state, get_logger_state())
        converted = openvino.convert_model(traced.program(FINGERPRINT_PAIR[0]))
    openvino.save_model(converted, str(folder / "model.xml"), compress_to_fp16=False)


def _compiled(kind: _Kind, folder: Path, profile: dict[str, Any], precision: str) -> Any:
    if kind is _QUANTIZED:
        return QuantizedModel(folder, profile, int(precision.removeprefix("int")))
    return kind.compiled(folder, profile, float32=precision == "float32")


def _quantize_best(reference: Any, folder: Path) -> str | None:
    from vecsel.text.quantize import choices_of_bits, quantize  # imports torch

    if choices := sorted({*choices_of_bits(reference.model)} & {*fastest_bits()}):
        quantize(reference.model, choices[0], folder / "model.bin")
    in_bits = functools.partial(QuantizedModel, folder, dataclasses.asdict(reference.profile))
    for bits in choices:
        matches = quantized_check(reference, in_bits(16)) if bits == 8 else encoder_check(reference)
        if matches(in_bits(bits)):
            return f"int{bits}"
    return None


def _precision(kind: _Kind, reference: Any, folder: Path) -> str | None:
    """Return the fastest precision in which the export matches the original, if any does."""
    matches, profile = kind.check(reference), dataclasses.asdict(reference.profile)
    # On about one text in 500, MPNet magnifies bfloat16's rounding, which few probes would show.
    touchy = kind is _ENCODER and reference.model[0].auto_model.config.model_type == "mpnet"
    for precision in ("float32",) if touchy else ("fastest", "float32"):
        if matches(_compiled(kind, folder, profile, precision)):
            return precision
    return None


def _convert_best(kind: _Kind, reference: Any, folder: Path) -> str | None:
    """Leave the quickest export in `folder`, and return its precision."""
    reference.model.tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    if kind is _QUANTIZED:
        return _quantize_best(reference, folder)
    if kind is _RERANKER:
        with contextlib.suppress(Exception):  # only models like BERT can be packed
            _convert(kind, reference.model, folder, packed=True)
            if precision := _precision(kind, reference, folder):
                return precision
    _convert(kind, reference.model, folder, packed=False)
    return _precision(kind, reference, folder)


def _export(kind: _Kind, reference: Any, folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, ignore_cleanup_errors=True) as temporary:
        work = Path(temporary) / "export"
        work.mkdir()
        try:
            precision = _convert_best(kind, reference, work)
        except Exception as error:  # tracing may fail in any way; the model still runs in torch
            _log.info("the model cannot be exported: %s", error)
            if kind is not _QUANTIZED or isinstance(error, OSError | MemoryError):
                return
            precision = None  # or each later process would load torch before the next best export
        if precision is None:
            (work / "model.bin").unlink(missing_ok=True)
        (work / "profile.json").write_bytes(orjson.dumps([precision, reference.profile]))
        shutil.rmtree(folder, ignore_errors=True)
        work.rename(folder)


def _cached(kind: _Kind, folder: Path) -> Any:
    """Return the export; or else whether one is known not to match its model."""
    try:
        precision, profile = orjson.loads((folder / "profile.json").read_bytes())
        if precision is None:
            return True
        compiled = _compiled(kind, folder, profile, precision)
        return compiled.intact() and compiled
    except Exception:  # missing or damaged; `tokenizers` raises nothing more specific
        return False


def _in_torch(kind: _Kind, name: str, device: str) -> Any:
    """Return the model on a GPU: in half precision, unless that moves the probes."""
    reference = kind.reference(name, device)
    matches = kind.check(reference)
    reference.model.half()
    return reference if matches(reference) else kind.reference(name, device)


def _load(kinds: list[_Kind], name: str, device: str) -> Any:
    """Return the first of these exports that matches the model, or else the model itself."""
    label = f"preparing {name}"
    if (device := pick_device(device)) != "cpu":
        return run_with_clock(label, lambda: _in_torch(kinds[-1], name, device))
    reference = functools.cache(lambda: kinds[-1].reference(name, "cpu"))

    def prepare(kind: _Kind, folder: Path) -> Any:
        model = reference()
        with contextlib.suppress(OSError):  # the cache is read-only, or another process won
            _export(kind, model, folder)
        return _cached(kind, folder)

    for kind in kinds:
        folder = _folder(kind, name)
        preparing = functools.partial(prepare, kind, folder)
        found = _cached(kind, folder) or run_with_clock(label, preparing)
        if isinstance(found, kind.compiled):
            return found
    return run_with_clock(label, reference)


def load_model(name: str, device: str) -> QuantizedModel | CompiledModel | ReferenceModel:
    """Return the fastest way to run a model that gives the vectors of sentence-transformers."""
    kinds = [_QUANTIZED, _ENCODER] if fastest_bits() else [_ENCODER]
    model: QuantizedModel | CompiledModel | ReferenceModel = _load(kinds, name, device)
    return model


def is_exported_pair_model(name: str) -> bool:
    return (_folder(_RERANKER, name) / "profile.json").exists()


def load_pair_model(name: str, device: str) -> CompiledPairModel | ReferencePairModel:
    """The same for a cross-encoder and its scores."""
    model: CompiledPairModel | ReferencePairModel = _load([_RERANKER], name, device)
    return model


def load_token_model(name: str, device: str) -> CompiledTokenModel | ReferenceTokenModel:
    """The same for a model's token vectors."""
    model: CompiledTokenModel | ReferenceTokenModel = _load([_TOKENS], name, device)
    return model
