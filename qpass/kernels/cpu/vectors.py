"""Shorthands for LLVM's vector IR."""

from collections.abc import Callable, Iterable, Iterator

from llvmlite import ir
from numba.core import cgutils

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


def size_of(element: ir.Type) -> int:
    return 4 if element == F32 else element.width // 8


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def shuffle(builder: ir.IRBuilder, vector: ir.Value, lanes: Iterable[int]) -> ir.Value:
    """The lanes named, where one past the end is a zero."""
    order = list(lanes)
    return builder.shuffle_vector(vector, vector.type(None), ir.VectorType(I32, len(order))(order))


def each(operation: Callable[[ir.Value, ir.Value], ir.Value], vector: ir.Value, constant: int) -> ir.Value:
    """An operation between every lane and one constant."""
    return operation(vector, vector.type([constant] * vector.type.count))


def add(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return (builder.fadd if left.type.element == F32 else builder.add)(left, right)


def view(builder: ir.IRBuilder, vector: ir.Value, element: ir.Type) -> ir.Value:
    """The same bits as lanes of another type."""
    count = vector.type.count * size_of(vector.type.element) // size_of(element)
    return builder.bitcast(vector, ir.VectorType(element, count))


def convert(builder: ir.IRBuilder, vector: ir.Value, element: ir.Type) -> ir.Value:
    """The same signed values as lanes of another type."""
    source, kind = vector.type.element, ir.VectorType(element, vector.type.count)
    if source == element:
        return vector
    if F32 in (source, element):
        return (builder.fptosi if source == F32 else builder.sitofp)(vector, kind)
    return (builder.sext if element.width > source.width else builder.trunc)(vector, kind)


def advance(builder: ir.IRBuilder, pointer: ir.Value, count: ir.Value | int, size: int = 1) -> ir.Value:
    """A pointer to bytes, `count` times `size` further on."""
    return builder.gep(pointer, [I64(count * size) if isinstance(count, int) else builder.mul(count, I64(size))])


def load(builder: ir.IRBuilder, pointer: ir.Value, element: ir.Type, count: int) -> ir.Value:
    return builder.load(builder.bitcast(pointer, ir.VectorType(element, count).as_pointer()), align=1)


def store(builder: ir.IRBuilder, value: ir.Value, pointer: ir.Value) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def broadcast(builder: ir.IRBuilder, pointer: ir.Value, kind: ir.VectorType, copies: int) -> ir.Value:
    """A vector made of `copies` of what is at `pointer`, loaded as one word so that LLVM sees a broadcast."""
    word = F32 if kind.element == F32 else ir.IntType(kind.element.width * kind.count // copies)
    return builder.bitcast(shuffle(builder, load(builder, pointer, word, 1), [0] * copies), kind)


def prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    read, keep, data = I32(0), I32(3), I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, read, keep, data)


def pin(builder: ir.IRBuilder, value: ir.Value, register: str) -> ir.Value:
    """No instruction, but the value is in that class of register here, and LLVM can neither move nor see through it."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", f"={register},0", [value], True)


def for_steps(builder: ir.IRBuilder, count: ir.Value, steps: Iterable[int]) -> Iterator[tuple[ir.Value, int]]:
    """A loop for each of the falling `steps`, over what those before it left of `count`. Gives its index and step."""
    first = I64(0)
    for step in steps:
        end = builder.sub(count, builder.urem(builder.sub(count, first), I64(step)))
        with cgutils.for_range_slice(builder, first, end, I64(step)) as (index, _):
            yield index, step
        first = end


def for_cases(builder: ir.IRBuilder, value: ir.Value, cases: Iterable[int]) -> Iterator[int]:
    """A branch for each of the values that `value` may have."""
    for case in cases:
        with builder.if_then(builder.icmp_signed("==", value, I64(case))):
            yield case
