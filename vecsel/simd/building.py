"""The pieces of LLVM code that the vector instructions are made of."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()


def call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def vector_bytes(context: Any) -> int:
    """Return the width of the target's best instruction for products of bytes."""
    features = context.codegen().magic_tuple()[2].split(",")
    return 64 if "+avx512vnni" in features else 32 if "+avx2" in features else 16


# Whether that is AVX2's, where signs are kept as stripes and products of bytes add up in int16.
AVX2_ONLY = vector_bytes(cpu_target.target_context) == 32


class Array:
    """An array argument. Its sizes are in items, and its strides in bytes."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array, self._context, self._builder = context.make_array(kind), context, builder
        array = array(context, builder, value)
        self.item, self.contiguous = kind.dtype, kind.layout == "C"
        self.start = builder.bitcast(array.data, I8.as_pointer())
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        self.strides = cgutils.unpack_tuple(builder, array.strides)
        if self.contiguous:  # the stride of an axis of one item is arbitrary
            self.strides[-1] = I64(kind.dtype.bitwidth // 8)
            for axis in reversed(range(kind.ndim - 1)):
                self.strides[axis] = builder.mul(self.strides[axis + 1], self.shape[axis + 1])

    def at(self, *places: Any) -> Any:
        """Return the address at these places on the first axes."""
        address = self.start
        for place, stride in zip(places, self.strides, strict=False):
            address = self._builder.gep(address, [self._builder.mul(place, stride)])
        return address

    def at_argument(self, kind: Any, value: Any) -> Any:
        """The same for an argument that is an integer, or a tuple of them."""
        pairs = [(kind, value)]
        if isinstance(kind, types.BaseTuple):
            pairs = list(zip(kind, cgutils.unpack_tuple(self._builder, value), strict=True))
        cast = self._context.cast
        return self.at(*(cast(self._builder, place, its, types.int64) for its, place in pairs))


def read(builder: Any, address: Any, kind: Any, offset: Any = None) -> Any:
    address = address if offset is None else builder.gep(address, [offset])
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def read_alone(builder: Any, address: Any, kind: Any) -> Any:
    """Read a number so that LLVM cannot merge several reads into a gather, which is slower."""
    return builder.load_atomic(builder.bitcast(address, kind.as_pointer()), "monotonic", 4)


def fetch(builder: Any, address: Any) -> None:
    """Start loading a line into the processor's cache. Any address is harmless."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


def write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def constant(element: Any, lanes: int, value: float) -> Any:
    return ir.Constant(ir.VectorType(element, lanes), [value] * lanes)


def shuffle(builder: Any, first: Any, second: Any, picks: Any) -> Any:
    picks = list(picks)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(picks)), picks))


def spread(builder: Any, value: Any, lanes: int) -> Any:
    first = builder.insert_element(constant(value.type, lanes, 0), value, I32(0))
    return shuffle(builder, first, first, [0] * lanes)


def nibbles(builder: Any, values: Any) -> tuple[Any, Any]:
    """Return the low and the high halves of a vector of bytes."""
    mask, shift = (constant(I8, values.type.count, value) for value in (15, 4))
    return builder.and_(values, mask), builder.lshr(values, shift)


def sums_are_short(code: Any, width: int) -> bool:
    """Tell whether to add products up in int16 first: eight pairs of four-bit codes fit."""
    return width == 32 and code == types.uint8


def short_products(builder: Any, *sides: Any) -> Any:
    """With AVX2, return the products of 32 unsigned and 32 signed bytes, two to an int16."""
    sides = tuple(builder.bitcast(side, ir.VectorType(I8, 32)) for side in sides)
    return call(builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), *sides)


def add_shorts(builder: Any, total: Any, shorts: Any) -> Any:
    """With AVX2, add int16 values to 32-bit lanes, two to a lane."""
    return add_pair_products(builder, total, shorts, constant(I16, 16, 1), width=32)


def add_products(builder: Any, total: Any, unsigned: Any, signed: Any, *, width: int) -> Any:
    """Add the products of two vectors of bytes to 32-bit lanes, four to a lane.

    At a `width` of 32, the unsigned bytes must be under 128.
    """
    if width == 64:
        words = [builder.bitcast(side, total.type) for side in (unsigned, signed)]
        return call(builder, "llvm.x86.avx512.vpdpbusd.512", total.type, total, *words)
    if width == 32:
        return add_shorts(builder, total, short_products(builder, unsigned, signed))
    # Widening products in plain IR, which LLVM lowers for NEON and for anything else.
    wide = ir.VectorType(I32, unsigned.type.count)
    products = builder.mul(builder.zext(unsigned, wide), builder.sext(signed, wide))
    return _add_neighbours(builder, total, products)


def add_pair_products(builder: Any, total: Any, *sides: Any, width: int) -> Any:
    """The same for two vectors of int16, two to a lane, which come as 32-bit lanes."""
    if width == 64:
        return call(builder, "llvm.x86.avx512.vpdpwssd.512", total.type, total, *sides)
    pairs, wide = (ir.VectorType(kind, 2 * total.type.count) for kind in (I16, I32))
    shorts = [builder.bitcast(side, pairs) for side in sides]
    if width == 32:
        return builder.add(total, call(builder, "llvm.x86.avx2.pmadd.wd", total.type, *shorts))
    widened = (builder.sext(side, wide) for side in shorts)
    return _add_neighbours(builder, total, builder.mul(*widened))


def _add_neighbours(builder: Any, total: Any, terms: Any) -> Any:
    count, step = terms.type.count, terms.type.count // total.type.count
    for first in range(step):
        total = builder.add(total, shuffle(builder, terms, terms, range(first, count, step)))
    return total
