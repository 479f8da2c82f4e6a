"""A model's folder: `model.json`, which is the commit point, and the weights that it names."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import safetensors.numpy
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from vecsel.errors import FormatError, NotFoundError
from vecsel.store import disk
from vecsel.store.database import storage_errors
from vecsel.store.lock import LOCK, writer_lock

FORMAT_VERSION = 1
MANIFEST = "model.json"
_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")

Arrays = dict[str, NDArray[Any]]
State = tuple[dict[str, Any], Arrays]


def _serialized(arrays: Arrays) -> bytes:
    # safetensors takes any array's memory to be in C order.
    ordered = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return bytes(safetensors.numpy.save(ordered))


def _checksum(values: dict[str, Any], weights: bytes) -> str:
    return xxh3_64_hexdigest(
        orjson.dumps([values, xxh3_64_hexdigest(weights)], option=orjson.OPT_SORT_KEYS)
    )


def _is_ours(manifest: Any) -> bool:
    return isinstance(manifest, dict) and "vecsel_format" in manifest


def holds_model(folder: Path) -> bool:
    try:
        return _is_ours(orjson.loads((folder / MANIFEST).read_bytes()))
    except (OSError, ValueError):
        return False


def _is_leftover(path: Path) -> bool:
    return bool(_WEIGHTS.fullmatch(path.name) or disk.TEMPORARY.fullmatch(path.name))


def check_target(folder: Path) -> None:
    """Refuse a place where saving a model would fail, or would harm other files."""
    with storage_errors(folder):
        if any(place.is_file() for place in (folder, *folder.parents)):
            raise FormatError(f"{folder} is a file, or is under one; a vecsel model is a folder")
        others = folder.exists() and any(
            path.name != LOCK and not _is_leftover(path) for path in folder.iterdir()
        )
    if others and not holds_model(folder):
        raise FormatError(
            f"{folder} holds other files and no vecsel model; name a new or empty folder"
        )


def save_state(folder: Path, state: State) -> None:
    """Replace the model in `folder`, atomically and durably."""
    values, weights = state[0], _serialized(state[1])
    digest = _checksum(values, weights)
    name = f"weights-{digest}.safetensors"
    manifest = {"vecsel_format": FORMAT_VERSION, "checksum": digest, "model": values}
    check_target(folder)
    with storage_errors(folder):
        disk.make_folder(folder)
        with writer_lock(folder):
            for file, data in ((name, weights), (MANIFEST, orjson.dumps(manifest))):
                with disk.replacing(folder / file) as temporary, disk.create(temporary) as opened:
                    disk.write(opened, data)
            for path in filter(_is_leftover, list(folder.iterdir())):
                if path.name != name:
                    disk.remove(path)


def _parse(folder: Path, data: bytes) -> State:
    manifest = orjson.loads(data)
    if not _is_ours(manifest):
        raise FormatError(f"{folder} is not a vecsel model: its {MANIFEST} is not ours")
    if (version := manifest["vecsel_format"]) != FORMAT_VERSION:
        raise FormatError(
            f"{folder} has format version {version}, but this release reads {FORMAT_VERSION}; "
            "upgrade vecsel"
        )
    weights = (folder / f"weights-{int(manifest['checksum'], 16):016x}.safetensors").read_bytes()
    if _checksum(manifest["model"], weights) != manifest["checksum"]:
        raise ValueError("its checksum does not match")
    return manifest["model"], safetensors.numpy.load(weights)


def load_state(folder: Path) -> State:
    with storage_errors(folder):
        if not (folder / MANIFEST).is_file():
            raise NotFoundError(f"there is no vecsel model at {folder}")
        while True:
            data = (folder / MANIFEST).read_bytes()
            try:
                return _parse(folder, data)
            except FormatError:
                raise
            except (FileNotFoundError, ValueError, TypeError, KeyError) as error:
                if data == (folder / MANIFEST).read_bytes():  # or else a writer has replaced it
                    raise FormatError(
                        f"the model at {folder} is damaged ({error}); restore it from a copy"
                    ) from error
