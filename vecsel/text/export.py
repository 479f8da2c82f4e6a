"""Exports a model for the CPU once, checks it against the original, and keeps it in the cache."""

import contextlib
import hashlib
import logging
import os
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import orjson

from vecsel.cache import cache_folder
from vecsel.progress import run_with_clock
from vecsel.text.compiled import CompiledModel, import_openvino
from vecsel.text.reference import FINGERPRINT_TEXT, Profile, ReferenceModel, Task, agree, quietly

_EXPORT_VERSION = 1
_PROBE_COSINE = 0.9997  # on a few probes; it leaves room for 0.999 on any text
_PROBES = (
    "a",
    "?",
    "Is breakfast included?",
    "Is parking included?",
    "  ALL CAPS, odd   spacing\tand a\nline break. ",
    "int main(void) { return x[42] >> 3; } // https://example.org/a_b?c=1",
    "Çıkış saati öğlen on ikidir. Die Straße ist gesperrt. Завтрак в семь. 早餐七点开始。 🙂",
    "The committee postponed its decision until the auditors had reported on the pension fund.",
    "1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20",
    FINGERPRINT_TEXT,
)
_log = logging.getLogger("vecsel")


def _folder(name: str) -> Path:
    openvino = import_openvino()
    processor = openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    files = sorted(Path(name).rglob("*")) if os.path.isabs(name) else []
    stamps = [
        (str(path), path.stat().st_size, path.stat().st_mtime_ns)
        for path in files
        if path.is_file()
    ]
    key = repr([_EXPORT_VERSION, name, stamps, openvino.__version__, processor])
    return cache_folder() / "models" / hashlib.sha256(key.encode()).hexdigest()[:24]


def _convert(model: Any, folder: Path) -> None:
    import torch

    class Unpadded(torch.nn.Module):
        """All of the model's modules, its pooling too, on texts of one length."""

        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, ids: Any) -> Any:
            features = {
                "input_ids": ids,
                "attention_mask": torch.ones_like(ids),
                "modality": "text",
            }
            return self.model(features)["sentence_embedding"]

    openvino, example = (
        import_openvino(),
        torch.tensor(model.tokenizer([_PROBES[2]] * 2)["input_ids"]),
    )
    with warnings.catch_warnings(
        action="ignore"
    ):  # of what a trace may get wrong; probes check that
        converted = openvino.convert_model(
            Unpadded().eval(), example_input=example, input=[([-1, -1], openvino.Type.i64)]
        )
    openvino.save_model(converted, str(folder / "model.xml"), compress_to_fp16=False)
    model.tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))


def _precision(reference: ReferenceModel, folder: Path) -> str | None:
    """Return the fastest precision in which the export matches the original, if any does."""
    profile = reference.profile
    long = " ".join(_PROBES * 8)
    while reference.count([profile.query_prompt + profile.passage_prompt + long])[0] > (
        profile.limit or 512
    ):
        long = long[: len(long) * 9 // 10]
    sides: list[tuple[str, Task]] = [
        (profile.query_prompt, "query"),
        (profile.passage_prompt, "passage"),
    ]
    probes = [probe[: len(long)] for probe in (*_PROBES, long)]
    expected = [reference.embed(probes, *side) for side in sides]
    for precision in ("fastest", "float32"):
        compiled = CompiledModel(folder, profile, float32=precision == "float32")
        if agree([compiled.embed(probes, *side) for side in sides], expected, _PROBE_COSINE):
            return precision
    return None


def _export(reference: ReferenceModel, folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, ignore_cleanup_errors=True) as temporary:
        work = Path(temporary) / "export"
        work.mkdir()
        try:
            with quietly():
                _convert(reference.model, work)
            precision = _precision(reference, work)
        except (
            Exception
        ) as error:  # any model may fail to trace, in any way; it still runs in torch
            _log.info("the model cannot be exported: %s", error)
            return
        if precision is None:
            (work / "model.bin").unlink()
        (work / "profile.json").write_bytes(orjson.dumps([precision, reference.profile]))
        shutil.rmtree(folder, ignore_errors=True)
        work.rename(folder)


def _cached(folder: Path) -> CompiledModel | bool:
    """Return the export; or else whether one is known not to match its model."""
    try:
        precision, fields = orjson.loads((folder / "profile.json").read_bytes())
        if precision is None:
            return True
        compiled = CompiledModel(folder, Profile(**fields), float32=precision == "float32")
        probe = compiled.embed([FINGERPRINT_TEXT], "", "passage")[0]
    except Exception:  # missing or damaged; `tokenizers` raises nothing more specific
        return False
    return agree(probe, compiled.profile.fingerprint, 0.999) and compiled


def load_model(name: str, device: str) -> CompiledModel | ReferenceModel:
    """Return the fastest way to run a model that gives the vectors of sentence-transformers."""
    label = f"preparing {name}"
    if device not in ("auto", "cpu"):
        return run_with_clock(label, lambda: ReferenceModel(name, device))
    folder = _folder(name)
    cached = _cached(folder)
    if isinstance(cached, CompiledModel):
        return cached

    def prepare() -> CompiledModel | ReferenceModel:
        reference = ReferenceModel(name, "cpu")
        if not cached:
            with contextlib.suppress(OSError):  # the cache is read-only, or another process won
                _export(reference, folder)
        exported = _cached(folder)
        return exported if isinstance(exported, CompiledModel) else reference

    return run_with_clock(label, prepare)
