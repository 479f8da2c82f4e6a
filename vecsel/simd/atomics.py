"""Counters that threads share inside kernels. Each step orders the reads and writes around it."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from vecsel.simd.building import I64, Array, call, vector_bytes


def _counter(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = Array(context, builder, signature.args[0], arguments[0])
    return builder.bitcast(array.at(arguments[1]), I64.as_pointer())


@intrinsic
def add_to(typing: Any, counters: Any, place: Any, step: Any) -> Any:
    """Add to an int64, and return what it was."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter = _counter(context, builder, signature, arguments)
        return builder.atomic_rmw("add", counter, arguments[2], "seq_cst")

    return types.int64(counters, types.int64, types.int64), generate


@intrinsic
def set_to(typing: Any, counters: Any, place: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        counter = _counter(context, builder, signature, arguments)
        builder.store_atomic(arguments[2], counter, "seq_cst", 8)

    return types.void(counters, types.int64, types.int64), generate


@intrinsic
def poll(typing: Any, counters: Any, place: Any) -> Any:
    """Read an int64 in a loop that waits, and leave the core to its other thread meanwhile."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if vector_bytes(context) > 16:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        return builder.load_atomic(_counter(context, builder, signature, arguments), "seq_cst", 8)

    return types.int64(counters, types.int64), generate
