"""Explicit vectors for numba kernels.

A `Vector` is a fixed number of lanes of one type, with `+`, `-` and `*` lane by lane. Everything is target-neutral
LLVM IR, which LLVM fits to the processor's registers; the few instructions named here are gated and have neutral twins.
Loads and stores take an offset in bytes from the start of a C-ordered array, and check no bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_I1, _I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
_, _PROCESSOR, _FEATURE_LIST = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = _FEATURE_LIST.split(",") + ["+dotprod"] * _PROCESSOR.startswith("apple-m")  # macOS may list none
_PSADBW = (
    (64, "+avx512bw", "llvm.x86.avx512.psad.bw.512"),
    (32, "+avx2", "llvm.x86.avx2.psad.bw"),
    (16, "+sse2", "llvm.x86.sse2.psad.bw"),
)
# Bytes in a register, feature, the instruction that multiplies bytes, and the one that widens its sums if it must.
_BYTE_PRODUCTS = (
    (64, "+avx512vnni", "llvm.x86.avx512.vpdpbusd.512", None),
    (64, "+avx512bw", "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
    (32, "+avxvnni", "llvm.x86.avx512.vpdpbusd.256", None),
    (32, "+avx2", "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    (16, "+ssse3", "llvm.x86.ssse3.pmadd.ub.sw.128", "llvm.x86.sse2.pmadd.wd"),
    (16, "+dotprod", "llvm.aarch64.neon.sdot.v4i32.v16i8", None),
)

UNSIGNED_BYTES = not {"+ssse3", "+avx2"}.isdisjoint(_FEATURES)
"""Whether `multiply_add` reads its first factor's bytes as unsigned, as x86 does."""

LARGE_REGISTERS = "+avx512bw" in _FEATURES
"""Whether the processor has 32 registers of 64 bytes."""


class Vector(types.Type):  # type: ignore[misc]
    """The numba type of `lanes` values of `dtype`."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        self.is_float = isinstance(dtype, types.Float)
        super().__init__(f"Vector({dtype}x{lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def _operation(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Let kernels call `emit(builder, result_type, *operands)`. `result` maps argument types to the result's."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def typed(_: Any, *arguments: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                unpacked = zip(arguments, cgutils.unpack_tuple(builder, values[0]), strict=True)
                operands = [_Operand(context, builder, *pair) for pair in unpacked]
                return emit(builder, context.get_value_type(signature.return_type), *operands)

            return result(*arguments)(types.StarArgTuple.from_types(arguments)), generate

        typed.__name__ = emit.__name__
        return intrinsic(prefer_literal=True)(typed)

    return decorate


class _Operand:
    """An argument's numba type and its LLVM value."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self._context, self._builder, self.kind, self.value = context, builder, kind, value

    def cast(self, kind: Any) -> Any:
        return self._context.cast(self._builder, self.value, self.kind, kind)

    def parts(self) -> Any:
        return self._context.make_array(self.kind)(self._context, self._builder, self.value)

    def address(self, offset: "_Operand", pointee: Any) -> Any:
        byte = self._builder.gep(self._builder.bitcast(self.parts().data, _I8.as_pointer()), [offset.cast(types.intp)])
        return self._builder.bitcast(byte, pointee.as_pointer())


def _vector_of(dtype: Any, lanes: Any) -> Vector:
    return Vector(dtype.instance_type, lanes.literal_value)


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def _suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _pick(builder: Any, vector: Any, lanes: Any, more: Any = None) -> Any:
    indices = ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes))
    return builder.shuffle_vector(vector, vector if more is None else more, indices)


def _repeat(builder: Any, value: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, _I32(0))
    return _pick(builder, single, [0] * lanes)


def _joined(builder: Any, pieces: list[Any]) -> Any:
    while len(pieces) > 1:
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [_pick(builder, low, range(2 * low.type.count), high) for low, high in pairs]
    return pieces[0]


def _add_neighbours(builder: Any, vector: Any) -> Any:
    evens, odds = (_pick(builder, vector, range(first, vector.type.count, 2)) for first in (0, 1))
    return builder.add(evens, odds)


@_operation(lambda array, offset, dtype, lanes: _vector_of(dtype, lanes))
def load(builder: Any, result: Any, array: Any, offset: Any, dtype: Any, lanes: Any) -> Any:
    """`load(array, offset, dtype, lanes)`"""
    return builder.load(array.address(offset, result), align=1)


@_operation(lambda array, offset, dtype: dtype.instance_type)
def load_one(builder: Any, result: Any, array: Any, offset: Any, dtype: Any) -> Any:
    """`load_one(array, offset, dtype)`: a scalar."""
    return builder.load(array.address(offset, result), align=1)


@_operation(lambda array, offset, dtype, lanes, count: _vector_of(dtype, lanes))
def load_first(builder: Any, result: Any, array: Any, offset: Any, dtype: Any, lanes: Any, count: Any) -> Any:
    """`load_first(array, offset, dtype, lanes, count)`: lanes from `count` on are 0, and their memory is not read."""
    indices = ir.Constant(ir.VectorType(_I32, result.count), list(range(result.count)))
    wanted = builder.icmp_signed("<", indices, _repeat(builder, count.cast(types.int32), result.count))
    name = f"llvm.masked.load.{_suffix(result)}.p0"
    return _call(builder, name, result, array.address(offset, result), _I32(1), wanted, ir.Constant(result, None))


@_operation(lambda array, offset, word, times, dtype, lanes: _vector_of(dtype, lanes))
def load_repeated(
    builder: Any, result: Any, array: Any, offset: Any, word: Any, times: Any, dtype: Any, lanes: Any
) -> Any:
    """`load_repeated(array, offset, word, times, dtype, lanes)`: integers of type `word`, each `times` in a row."""
    integer, copies = ir.IntType(word.kind.instance_type.bitwidth), times.kind.literal_value
    first, count = array.address(offset, integer), result.count * result.element.width // (integer.width * copies)
    words = (builder.load(builder.gep(first, [_I32(place)]), align=1) for place in range(count))
    return builder.bitcast(_joined(builder, [_repeat(builder, value, copies) for value in words]), result)


@_operation(lambda array, offset, value: types.none)
def store(builder: Any, result: Any, array: Any, offset: Any, value: Any) -> Any:
    """`store(array, offset, value)`: a vector or a scalar."""
    builder.store(value.value, array.address(offset, value.value.type), align=1)
    return ir.Constant(result, None)


@_operation(lambda array, offset, *vectors: types.none)
def store_rows(builder: Any, result: Any, array: Any, offset: Any, *vectors: Any) -> Any:
    """`store_rows(array, offset, *vectors)`: integer vectors as int32, each one row of a 2-D array below the last."""
    lanes = ir.VectorType(_I32, vectors[0].kind.lanes)
    address = builder.bitcast(array.address(offset, lanes), _I8.as_pointer())
    for vector in vectors:
        builder.store(builder.trunc(vector.value, lanes), builder.bitcast(address, lanes.as_pointer()), align=1)
        address = builder.gep(address, [builder.extract_value(array.parts().strides, 0)])
    return ir.Constant(result, None)


@_operation(lambda array, offset: types.none)
def prefetch(builder: Any, result: Any, array: Any, offset: Any) -> Any:
    """`prefetch(array, offset)`: start to bring that cache line in."""
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), array.address(offset, _I8), _I32(0), _I32(3), _I32(1))
    return ir.Constant(result, None)


@_operation(lambda: types.none)
def never_inline(builder: Any, result: Any) -> Any:
    """`never_inline()`: keep one copy of the calling function, which saves seconds of compiling a large one."""
    builder.function.attributes.add("noinline")
    return ir.Constant(result, None)


@_operation(lambda value, dtype, lanes: _vector_of(dtype, lanes))
def splat(builder: Any, result: Any, value: Any, dtype: Any, lanes: Any) -> Any:
    """`splat(value, dtype, lanes)`: the value in every lane."""
    return _repeat(builder, value.cast(dtype.kind.instance_type), result.count)


@_operation(lambda vector, dtype: Vector(dtype.instance_type, vector.lanes))
def convert(builder: Any, result: Any, vector: Any, dtype: Any) -> Any:
    """`convert(vector, dtype)`: as `astype` does, for values that fit."""
    source, target = vector.kind.dtype, dtype.kind.instance_type
    wider = target.bitwidth > source.bitwidth
    if vector.kind.is_float:
        emit = (builder.fpext if wider else builder.fptrunc) if isinstance(target, types.Float) else builder.fptosi
    elif isinstance(target, types.Float):
        emit = builder.sitofp if source.signed else builder.uitofp
    else:
        emit = (builder.sext if source.signed else builder.zext) if wider else builder.trunc
    return emit(vector.value, result)


def _float_function(name: str) -> Any:
    @_operation(lambda vector: vector)
    def apply(builder: Any, result: Any, vector: Any) -> Any:
        return _call(builder, f"llvm.{name}.{_suffix(result)}", result, vector.value)

    return apply


absolute, square_root, nearest_whole = map(_float_function, ("fabs", "sqrt", "rint"))


def _float_choice(comparison: str) -> Any:
    @_operation(lambda first, second: first)
    def choose(builder: Any, result: Any, first: Any, second: Any) -> Any:
        return builder.select(builder.fcmp_ordered(comparison, first.value, second.value), first.value, second.value)

    return choose


greater, lesser = map(_float_choice, "><")


@_operation(lambda vector: vector)
def without_last(builder: Any, result: Any, vector: Any) -> Any:
    """`without_last(vector)`: the vector with 0 in its last lane."""
    return builder.insert_element(vector.value, result.element(0), _I32(result.count - 1))


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any], lanes: int = 1) -> Any:
    while (count := vector.type.count) > lanes:
        vector = combine(_pick(builder, vector, range(count // 2)), _pick(builder, vector, range(count // 2, count)))
    return builder.extract_element(vector, _I32(0)) if lanes == 1 else vector


@_operation(lambda vector: vector.dtype)
def total(builder: Any, result: Any, vector: Any) -> Any:
    """`total(vector)`: the sum of the lanes, added half onto half, so that every processor rounds alike."""
    return _fold(builder, vector.value, builder.fadd if vector.kind.is_float else builder.add)


@_operation(lambda vector, lanes: Vector(vector.dtype, lanes.literal_value))
def folded(builder: Any, result: Any, vector: Any, lanes: Any) -> Any:
    """`folded(vector, lanes)`: the sum of an integer vector's pieces of that many lanes."""
    return _fold(builder, vector.value, builder.add, result.count)


@_operation(lambda vector: vector.dtype)
def greatest(builder: Any, result: Any, vector: Any) -> Any:
    """`greatest(vector)`: the greatest lane of a float vector."""
    return _fold(builder, vector.value, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@_operation(lambda first, second: types.int64)
def not_above(builder: Any, result: Any, first: Any, second: Any) -> Any:
    """`not_above(first, second)`: a mask whose bit i is set unless `first[i] > second[i]`."""
    lanes = builder.fcmp_unordered("<=", first.value, second.value)
    return builder.zext(builder.bitcast(lanes, ir.IntType(first.kind.lanes)), _I64)


@_operation(lambda mask: types.int64)
def lowest_bit(builder: Any, result: Any, mask: Any) -> Any:
    """`lowest_bit(mask)`: the position of the lowest set bit of a mask that is not 0."""
    return builder.cttz(mask.cast(types.int64), _I1(1))


@_operation(lambda first, second: Vector(types.int32, first.lanes // 2))
def multiply_pairs(builder: Any, result: Any, first: Any, second: Any) -> Any:
    """`multiply_pairs(first, second)`: products of int16 lanes, summed two by two. On x86, `pmaddwd`."""
    wide = ir.VectorType(_I32, first.kind.lanes)
    return _add_neighbours(builder, builder.mul(builder.sext(first.value, wide), builder.sext(second.value, wide)))


@_operation(lambda first, second: Vector(types.int64, first.lanes // 8))
def sum_differences(builder: Any, result: Any, first: Any, second: Any) -> Any:
    """`sum_differences(first, second)`: absolute differences of uint8 lanes, summed in eights. On x86, `psadbw`."""
    a, b, lanes = first.value, second.value, first.kind.lanes
    for size, feature, name in _PSADBW:
        if feature in _FEATURES and lanes % size == 0:
            parts = (range(start, start + size) for start in range(0, lanes, size))
            sums = ir.VectorType(_I64, size // 8)
            return _joined(
                builder, [_call(builder, name, sums, *(_pick(builder, x, p) for x in (a, b))) for p in parts]
            )
    gaps = builder.select(builder.icmp_unsigned(">", a, b), builder.sub(a, b), builder.sub(b, a))
    sums = builder.zext(gaps, ir.VectorType(_I16, lanes))
    for _ in range(3):
        sums = _add_neighbours(builder, sums)
    return builder.zext(sums, result)


@_operation(lambda vector, dtype: Vector(dtype.instance_type, vector.lanes))
def reinterpret(builder: Any, result: Any, vector: Any, dtype: Any) -> Any:
    """`reinterpret(vector, dtype)`: the same bits, as another type of the same width."""
    return builder.bitcast(vector.value, result)


@_operation(lambda first, second, sums: sums)
def multiply_add(builder: Any, result: Any, first: Any, second: Any, sums: Any) -> Any:
    """`multiply_add(first, second, sums)`: `first * second + sums`, which floats round once where there is FMA.

    An int32 lane of a factor stands for its four bytes, and the four products are added up. `second`'s are signed; see
    `UNSIGNED_BYTES` for `first`'s. The first two products, and the last two, must each sum to a value that fits int16.
    """
    if sums.kind.is_float:
        return _call(builder, f"llvm.fmuladd.{_suffix(result)}", result, first.value, second.value, sums.value)
    a, b = (builder.bitcast(factor.value, ir.VectorType(_I8, 4 * result.count)) for factor in (first, second))
    for size, feature, multiply, widen in _BYTE_PRODUCTS:
        if feature in _FEATURES:
            pieces = []
            for start in range(0, a.type.count, size):
                factors = [_pick(builder, x, range(start, start + size)) for x in (a, b)]
                piece = _pick(builder, sums.value, range(start // 4, (start + size) // 4))
                if widen:
                    pairs = _call(builder, multiply, ir.VectorType(_I16, size // 2), *factors)
                    quads = _call(builder, widen, piece.type, pairs, ir.Constant(pairs.type, [1] * (size // 2)))
                    pieces.append(builder.add(piece, quads))
                else:
                    pieces.append(_call(builder, multiply, piece.type, piece, *factors))
            return _joined(builder, pieces)
    products = builder.mul(*(builder.sext(x, ir.VectorType(_I16, x.type.count)) for x in (a, b)))
    pairs = builder.sext(_add_neighbours(builder, products), ir.VectorType(_I32, 2 * result.count))
    return builder.add(sums.value, _add_neighbours(builder, pairs))


def _define_operator(symbols: tuple[Any, ...], instruction: str) -> None:
    def typer(_: Any) -> Callable[[Any, Any], Any]:
        return lambda first, second: first if isinstance(first, Vector) and first == second else None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, "f" + instruction if signature.return_type.is_float else instruction)(*values)

    for symbol in symbols:
        type_callable(symbol)(typer)
        lower_builtin(symbol, Vector, Vector)(generate)


_define_operator((operator.add, operator.iadd), "add")
_define_operator((operator.sub, operator.isub), "sub")
_define_operator((operator.mul, operator.imul), "mul")
