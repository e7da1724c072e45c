"""A numba type for sixteen float32 values, backed by LLVM's portable `<16 x float>`.

Every operation is elementwise IEEE arithmetic or a reduction in a fixed order, so results do not
depend on the instruction set. Operators and methods have the names of torch's, and a scalar operand
is rounded to float32 as in torch, so one function runs both in kernels and on tensors.

    + - * /  -x  abs(x)     as on float32; either operand may be a scalar
    == < >                  1.0 where true, 0.0 where false
    x.clamp(low, high)      NaN becomes `low`
    x.floor()  x.round()    ties round to even
    x.sum()  x.max()        a float32, by halving: lanes i and i + 8 first, then i and i + 4, ...
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, bound_function, infer_getattr
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

VECTOR_WIDTH = 16
type Float32x16 = Any  # In annotations: a vector in a kernel, or a float32 tensor in Python.

_INT = ir.IntType(32)
FLOATS_IR = ir.VectorType(ir.FloatType(), VECTOR_WIDTH)
INTS_IR = ir.VectorType(_INT, VECTOR_WIDTH)


class _Float32x16Type(types.Type):
    def __init__(self) -> None:
        super().__init__("Floats")


float32x16 = _Float32x16Type()


@register_model(_Float32x16Type)
class _Float32x16Model(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS_IR)


def call_llvm(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    """Emit, with `builder`, a call of the function `name` on `arguments` that returns
    `result_type`.
    """
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    """Emit, with `builder`, the vector of the elements of `vector` at the indices `lanes`."""
    mask = ir.Constant(ir.VectorType(_INT, len(lanes)), lanes)
    return builder.shuffle_vector(vector, vector, mask)


def emit_broadcast(builder: Any, scalar: Any, width: int = VECTOR_WIDTH) -> Any:
    """Emit, with `builder`, a vector of `width` copies of `scalar`."""
    single = ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined)
    return emit_shuffle(builder, builder.insert_element(single, scalar, _INT(0)), [0] * width)


def emit_address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Emit the address of `array.flat[offset]`, in an intrinsic whose `values` are (array, offset,
    ...).

    The parameters are those of a numba code generator.
    """
    array = context.make_array(signature.args[0])(context, builder, values[0])
    offset = context.cast(builder, values[1], signature.args[1], types.intp)
    return builder.gep(array.data, [offset])


def _as_vector(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    if numba_type == float32x16:
        return value
    return emit_broadcast(builder, context.cast(builder, value, numba_type, types.float32))


def _register_lowering(key: Any, emit_ir: Callable[..., Any], *numba_types: Any) -> None:
    @lower_builtin(key, *numba_types)
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit_ir(builder, *(_as_vector(context, builder, *pair) for pair in pairs))


def _register_binary(emit_ir: Callable[..., Any], *operators: Any) -> None:
    def resolve_type(left, right):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        is_numeric = all(
            isinstance(numba_type, _Float32x16Type | types.Number | types.Boolean)
            for numba_type in (left, right)
        )
        return float32x16 if is_numeric and float32x16 in (left, right) else None

    for key in operators:
        type_callable(key)(lambda context: resolve_type)
        for numba_types in (
            (float32x16, float32x16),
            (float32x16, types.Any),
            (types.Any, float32x16),
        ):
            _register_lowering(key, emit_ir, *numba_types)


def _register_unary(emit_ir: Callable[..., Any], key: Any) -> None:
    type_callable(key)(lambda context: lambda value: float32x16 if value == float32x16 else None)
    _register_lowering(key, emit_ir, float32x16)


def _create_comparison(predicate: str) -> Callable[..., Any]:
    one, zero = FLOATS_IR([1.0] * VECTOR_WIDTH), FLOATS_IR([0.0] * VECTOR_WIDTH)
    return lambda builder, x, y: builder.select(builder.fcmp_ordered(predicate, x, y), one, zero)


def _create_elementwise(name: str) -> Callable[..., Any]:
    return lambda builder, x: call_llvm(builder, f"llvm.{name}.v16f32", FLOATS_IR, x)


def _emit_maximum(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


def _emit_clamp(builder: Any, x: Any, low: Any, high: Any) -> Any:
    x = _emit_maximum(builder, x, low)
    return builder.select(builder.fcmp_ordered("<", x, high), x, high)


def _create_reduction(combine: Callable[..., Any]) -> Callable[..., Any]:
    def emit_ir(builder: Any, x: Any) -> Any:
        for half in (8, 4, 2, 1):
            lanes = list(range(2 * half))
            x = combine(
                builder, *(emit_shuffle(builder, x, s) for s in (lanes[:half], lanes[half:]))
            )
        return builder.extract_element(x, _INT(0))

    return emit_ir


@infer_getattr
class _MethodTemplate(AttributeTemplate):
    key = float32x16


def _register_method(
    name: str, emit_ir: Callable[..., Any], result_type: Any, operand_count: int = 0
) -> None:
    resolve = bound_function(f"Floats.{name}")(
        lambda self, numba_type, args, kwargs: result_type(*args)
    )
    setattr(_MethodTemplate, f"resolve_{name}", resolve)
    _register_lowering(f"Floats.{name}", emit_ir, float32x16, *[types.Any] * operand_count)


_register_binary(ir.IRBuilder.fadd, operator.add, operator.iadd)
_register_binary(ir.IRBuilder.fsub, operator.sub, operator.isub)
_register_binary(ir.IRBuilder.fmul, operator.mul, operator.imul)
_register_binary(ir.IRBuilder.fdiv, operator.truediv, operator.itruediv)
_register_binary(_create_comparison("=="), operator.eq)
_register_binary(_create_comparison("<"), operator.lt)
_register_binary(_create_comparison(">"), operator.gt)
_register_unary(ir.IRBuilder.fneg, operator.neg)
_register_unary(_create_elementwise("fabs"), abs)
_register_method("clamp", _emit_clamp, float32x16, operand_count=2)
_register_method("floor", _create_elementwise("floor"), float32x16)
_register_method("round", _create_elementwise("rint"), float32x16)
_register_method("sum", _create_reduction(ir.IRBuilder.fadd), types.float32)
_register_method("max", _create_reduction(_emit_maximum), types.float32)


@intrinsic
def splat(typing: Any, scalar: Any) -> Any:
    """Return a vector of sixteen copies of `scalar`."""
    return float32x16(scalar), lambda context, builder, _, values: _as_vector(
        context, builder, values[0], scalar
    )


@intrinsic
def iota(typing: Any) -> Any:
    """Return the vector 0, 1, ..., 15."""
    return float32x16(), lambda *_: FLOATS_IR([float(lane) for lane in range(VECTOR_WIDTH)])


@intrinsic
def load(typing: Any, array: Any, offset: Any) -> Any:
    """Load `array.flat[offset : offset + 16]` of a C-ordered float32 or int array, as floats."""

    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stored_type = ir.VectorType(context.get_data_type(array.dtype), VECTOR_WIDTH)
        pointer = builder.bitcast(
            emit_address(context, builder, signature, values), stored_type.as_pointer()
        )
        vector = builder.load(pointer, align=1)
        if array.dtype == types.float32:
            return vector
        return (builder.sitofp if array.dtype.signed else builder.uitofp)(vector, FLOATS_IR)

    return float32x16(array, offset), emit_ir


@intrinsic
def store(typing: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write `vector` to `array.flat[offset : offset + 16]`.

    For an integer array, the values must be in its range, and are truncated toward zero.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> None:
        stored_type = ir.VectorType(context.get_data_type(array.dtype), VECTOR_WIDTH)
        pointer = builder.bitcast(
            emit_address(context, builder, signature, values), stored_type.as_pointer()
        )
        value = values[2]
        if array.dtype != types.float32:
            value = builder.fptosi(value, INTS_IR)
            value = value if stored_type == INTS_IR else builder.trunc(value, stored_type)
        builder.store(value, pointer, align=1)

    return types.none(array, offset, float32x16), emit_ir


def _create_prefetch(is_write: bool) -> Any:
    @intrinsic
    def prefetch_element(typing: Any, array: Any, offset: Any) -> Any:
        def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> None:
            pointer = emit_address(context, builder, signature, values)
            pointer = builder.bitcast(pointer, cgutils.voidptr_t)
            hints = _INT(int(is_write)), _INT(3), _INT(1)  # Maximum locality; the data cache.
            call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *hints)

        return types.none(array, offset), emit_ir

    return prefetch_element


# Each takes (array, offset), and prefetches `array.flat[offset]` into the CPU cache.
prefetch, prefetch_for_write = _create_prefetch(False), _create_prefetch(True)
