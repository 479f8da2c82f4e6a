"""Which device a name stands for. On a machine with no NVIDIA driver this imports no torch."""

import ctypes
import functools
import os
import re
from importlib import metadata
from typing import Any

from vecsel.errors import InputError, ModelError


@functools.cache
def _has_cuda() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    import torch

    return bool(torch.cuda.is_available())


def check_device(device: object) -> None:
    """Refuse a name that is no device's, and a GPU that is not there."""
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
        raise InputError(
            f'got device={device!r}, expected "auto", "cpu", "cuda", "cuda:N" or "mps"'
        )
    if device in ("auto", "cpu"):
        return
    kind, _, number = device.partition(":")
    if kind == "mps" or _has_cuda():
        import torch

        if int(number or 0) < getattr(torch, kind).device_count():
            return
    raise ModelError(f'got device={device!r}, but torch finds no such GPU; use device="auto"')


def pick_device(device: str) -> str:
    check_device(device)
    return device if device != "auto" else "cuda" if _has_cuda() else "cpu"


@functools.cache
def import_faiss() -> Any:
    """FAISS brings an OpenMP runtime, which searching on a CPU does without."""
    if all(any(metadata.distributions(name=name)) for name in ("faiss-cpu", "faiss-gpu")):
        raise ModelError(
            "faiss-cpu and faiss-gpu have overwritten each other's files; run "
            "pip uninstall -y faiss-cpu faiss-gpu, then install one of them"
        )
    import faiss

    return faiss
