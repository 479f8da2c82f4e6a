"""Which device a name stands for. On a machine with no NVIDIA driver this imports no torch."""

import contextlib
import ctypes
import functools
import os
import re
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from llvmlite.binding import get_host_cpu_features

from vecsel.errors import InputError, ModelError

_CORE_TYPE = "OPENBLAS_CORETYPE"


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


@contextlib.contextmanager
def _blas_kernels() -> Iterator[None]:
    """Tell an OpenBLAS that loads meanwhile which kernels suit, unless the user has told it.

    The one in FAISS's wheels is from 2021. It takes a later processor for one without AVX, and
    then multiplies several times slower.
    """
    features = get_host_cpu_features()
    if _CORE_TYPE in os.environ or not (features.get("avx2") and features.get("fma")):
        yield
        return
    os.environ[_CORE_TYPE] = "SkylakeX" if features.get("avx512vl") else "Haswell"
    try:
        yield
    finally:
        os.environ.pop(_CORE_TYPE, None)


@functools.cache
def import_faiss() -> Any:
    """FAISS brings an OpenMP runtime, which searching on a CPU does without."""
    if all(any(metadata.distributions(name=name)) for name in ("faiss-cpu", "faiss-gpu")):
        raise ModelError(
            "faiss-cpu and faiss-gpu have overwritten each other's files; run "
            "pip uninstall -y faiss-cpu faiss-gpu, then install one of them"
        )
    with _blas_kernels():
        import faiss

    return faiss
