"""ATen's elementwise operators, as formulas.

A rule takes the dtype of the result, and the operator's arguments with views for tensors.
"""

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import dtype as DType

from qpass.backend.plan.steps import Count, read
from qpass.backend.plan.views import Declined, View
from qpass.kernels.cpu.formulas import STORED, Formula

Rule = Callable[..., Formula]


def cast(value: Any, dtype: DType) -> Formula:
    """From a formula, a view, a size or a number."""
    if isinstance(value, bool | int | float):
        number = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None).to(dtype).item()
        return Formula("constant", dtype, (repr(number + 0) if dtype == torch.bool else repr(number),))
    if isinstance(value, complex):
        raise Declined("a complex number")
    formula = value if isinstance(value, Formula) else read(value if isinstance(value, View) else Count(value))
    if formula.dtype not in STORED or dtype not in STORED:
        raise Declined(f"no native loop converts {formula.dtype} to {dtype}")
    return formula if formula.dtype == dtype else Formula("cast", dtype, (formula,))


def apply(operation: str, *values: Any) -> Formula:
    """In float32."""
    return Formula(operation, torch.float32, tuple(cast(value, torch.float32) for value in values))


def _arithmetic(instruction: str, dtype: DType, *values: Any) -> Formula:
    if dtype == torch.bool:
        raise Declined("arithmetic on booleans")
    if dtype.is_floating_point:
        return apply(f"f{instruction}", *values)
    return Formula(instruction, torch.int64, tuple(cast(value, torch.int64) for value in values))


def _sum(instruction: str) -> Rule:
    def rule(dtype: DType, left: Any, right: Any, /, alpha: Any = 1) -> Formula:
        return _arithmetic(instruction, dtype, left, right if alpha == 1 else _arithmetic("mul", dtype, right, alpha))

    return rule


def _float_only(rule: Rule) -> Rule:
    def checked(dtype: DType, *arguments: Any, **options: Any) -> Formula:
        if not dtype.is_floating_point:
            raise Declined("on integers")
        return rule(*arguments, **options)

    return checked


def _function(name: str) -> Rule:
    return _float_only(lambda x: apply(name, x))


def _divide(left: Any, right: Any, rounding_mode: str | None = None) -> Formula:
    if rounding_mode:
        raise Declined("a division that rounds")
    return apply("fdiv", left, right)


def rsqrt(x: Any) -> Formula:
    return apply("fdiv", 1, apply("sqrt", x))


def _power(x: Any, exponent: Any) -> Formula:
    if not isinstance(exponent, int | float) or exponent not in (2, 3, 0.5, -0.5):
        raise Declined("a power other than a square, a cube or a root")
    if exponent < 1:
        return apply("sqrt", x) if exponent > 0 else rsqrt(x)
    square = apply("fmul", x, x)
    return square if exponent == 2 else apply("fmul", square, x)


def _relation(symbol: str) -> Rule:
    def rule(dtype: DType, *values: Any) -> Formula:
        common = torch.result_type(*map(_example, values))
        return Formula(symbol, torch.bool, tuple(cast(value, common) for value in values))

    return rule


def _example(value: Any) -> Any:
    """Something that torch promotes in the same way."""
    if isinstance(value, View):
        return torch.empty([1] * len(value.shape), dtype=value.dtype, device="meta")
    return 1 if isinstance(value, sympy.Expr) else value


def _bitwise(instruction: str) -> Rule:
    return lambda dtype, *values: Formula(instruction, dtype, tuple(cast(value, dtype) for value in values))


def _where(dtype: DType, condition: Any, then: Any, other: Any) -> Formula:
    return Formula("where", dtype, (cast(condition, torch.bool), cast(then, dtype), cast(other, dtype)))


def _range(dtype: DType, *bounds: Any) -> Formula:
    if any(isinstance(bound, float) for bound in bounds) or bounds[2:] not in ((), (1,)):
        raise Declined("a range whose step is not 1")
    return read(Count(bounds[0] if len(bounds) > 1 else 0, 1))


def _argument(position: int) -> Rule:
    """For copies and fills. Their options, such as the dtype and the layout, are in the result already."""
    return lambda dtype, /, *arguments, **_: cast(arguments[position], dtype)


def _filled(number: int) -> Rule:
    return lambda dtype, /, *_, **__: cast(number, dtype)


# By the operator's name, which covers its overloads and its form that writes in place.
RULES: dict[str, Rule] = {
    "add": _sum("add"),
    "sub": _sum("sub"),
    "rsub": lambda dtype, left, right, alpha=1: _sum("sub")(dtype, right, left, alpha),
    "mul": lambda dtype, left, right: _arithmetic("mul", dtype, left, right),
    "neg": lambda dtype, x: _arithmetic("mul", dtype, x, -1),
    "div": _float_only(_divide),
    "pow": _float_only(_power),
    "rsqrt": _float_only(rsqrt),
    "reciprocal": _float_only(lambda x: _divide(1, x)),
    "abs": _function("fabs"),
    **{name: _function(name) for name in ("sqrt", "exp", "cos", "sin", "tanh", "sigmoid", "silu", "relu")},
    "gelu": _float_only(lambda x, approximate="none": apply("gelu_tanh" if approximate == "tanh" else "gelu", x)),
    **{name: _relation(symbol) for name, symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items()},
    "eq": _relation("=="),
    "ne": _relation("!="),
    "bitwise_and": _bitwise("and_"),
    "bitwise_or": _bitwise("or_"),
    "bitwise_not": lambda dtype, x: _bitwise("xor")(dtype, x, -1),
    "where": _where,
    "masked_fill": lambda dtype, x, mask, value: _where(dtype, mask, value, x),
    "arange": lambda dtype, /, *bounds, **_: _range(dtype, *bounds),
    **dict.fromkeys(("clone", "_to_copy", "lift_fresh_copy", "scalar_tensor"), _argument(0)),
    **dict.fromkeys(("copy", "fill", "full", "full_like"), _argument(1)),
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), _filled(0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), _filled(1)),
}
