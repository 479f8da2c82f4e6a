"""Numba compilation, with its cache outside the package folder."""

import contextlib
import functools
import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

from vecsel.cache import cache_folder
from vecsel.progress import show_time


@functools.cache
def _kernel_folder(package: Path) -> str:
    # Numba notices a change to a kernel's own file, but not to the files that it calls into.
    root = Path(__file__).parent
    shared = [*root.glob("simd/*.py"), root / "weights.py", root / "jit.py"]
    sources = sorted([*package.glob("*.py"), *shared])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return str(cache_folder() / "kernels" / digest[:16])


class _QuickCache(FunctionCache):
    """Loads a kernel without setting up the compiler, which would take a third of a command's time.

    Only Numba's memory runtime needs that, and kernels do without it.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        with contextlib.suppress(OSError):
            return self._load_overload(signature, context)


class _Part(JITCodeLibrary):
    """Code that is only pasted into kernels, and is optimised and assembled there.

    Numba would also do both for each part by itself, which takes a third longer in all.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # keeps a copy for the kernels
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"  # LLVM emits no code for these
        super()._finalize_final_module()


class _PartCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Part(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


class _Clock(event.Listener):
    """Shows the time that our kernels have taken to compile. Numba compiles one at a time."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._running: tuple[Any, Future[None], threading.Thread] | None = None

    def _show(self, done: Future[None]) -> None:
        self._seconds = show_time("compiling on first use, in all", done, self._seconds)

    def on_start(self, started: Any) -> None:
        dispatcher = started.data["dispatcher"]
        if self._running is None and str(dispatcher.__module__).startswith("vecsel."):
            done: Future[None] = Future()
            thread = threading.Thread(target=self._show, args=(done,), daemon=True)
            thread.start()
            self._running = dispatcher, done, thread

    def on_end(self, ended: Any) -> None:
        if self._running is not None and self._running[0] is ended.data["dispatcher"]:
            (_, done, thread), self._running = self._running, None
            done.set_result(None)
            thread.join()


event.register("numba:compile", _Clock())


def _compile(function: Any, **options: Any) -> Any:
    # Kernels allocate nothing, so reference counting, which costs more than they do, is off.
    return numba.njit(function, nogil=True, error_model="numpy", _nrt=False, **options)


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile on first call, cache on disk, and run without the interpreter lock."""
    compiled, users_folder = _compile(function), numba.config.CACHE_DIR
    numba.config.CACHE_DIR = _kernel_folder(Path(function.__code__.co_filename).parent)
    try:
        with contextlib.suppress(RuntimeError):  # no folder is writable
            compiled._cache = _QuickCache(function)
    finally:
        numba.config.CACHE_DIR = users_folder
    return cast(F, compiled)


class FixedKernel:
    """A kernel whose arguments always have the types of its first call, which it does not check.

    Looking at them takes a tenth of a small search. The tests look, with `checked`.
    """

    checked = False

    def __init__(self, function: Any) -> None:
        self.dispatcher = kernel(function)
        self._entry: Any = None

    def call(self, *arguments: Any) -> Any:
        if self.checked:
            return self.dispatcher(*arguments)
        if self._entry is None:
            self._entry = self.dispatcher.compile(tuple(map(numba.typeof, arguments)))
        return self._entry(*arguments)


FIXED_KERNELS: list[FixedKernel] = []


def fixed_kernel[F: Callable[..., Any]](function: F) -> F:
    FIXED_KERNELS.append(fixed := FixedKernel(function))
    return cast(F, fixed.call)


def fixed_kernels[F: Callable[..., Any]](function: F) -> tuple[F, F]:
    """Return two, for a function that takes two sets of types."""
    return fixed_kernel(function), fixed_kernel(function)


def inlined[F: Callable[..., Any]](function: F, **options: Any) -> F:
    """Compile a part of a kernel, which Python never calls."""
    options |= {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, _compile(function, pipeline_class=_PartCompiler, **options))


def viewing[F: Callable[..., Any]](function: F) -> F:
    """The same for a part that returns a view, which Numba allows only if it pastes the part in."""
    return inlined(function, inline="always")


def in_any_order[F: Callable[..., Any]](function: F) -> F:
    """The same for a part whose sums and maxima of finite numbers may be vectorised."""
    return inlined(function, fastmath={"reassoc", "nnan", "nsz"})
