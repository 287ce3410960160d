"""The `torch.ops.qpass` operators, where passes, kernels and exporters meet, and the choice of kernel."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qpass.kernels import convolution, reference
from qpass.kernels.operands import FUNCTIONS, TENSOR_FIELDS, Fused, Operands
from qpass.numerics import packing
from qpass.numerics.patches import Window

# Each operator ends with a range of the site's outputs, and the fields of `Operands`.
_SITE = (
    "int start, int stop, Tensor codes, Tensor scale, Tensor? offset, Tensor? shift, Tensor multiplier, "
    "Tensor? input_scale, Tensor? input_clip, Tensor? groups, "
    "int block, int input_bits, bool input_symmetric, int bits, int group_size"
)
_library = torch.library.Library("qpass", "DEF")
_library.define(f"linear(Tensor x, Tensor? bias, {_SITE}) -> Tensor")
_FUSED = "Tensor? factor, Tensor? addend, Tensor? residual, str function, float epsilon"
_library.define(f"fused_linear(Tensor x, Tensor? bias, {_FUSED}, {_SITE}) -> Tensor")
_library.define(
    f"expert_linear(Tensor x, Tensor experts, int outputs, {_SITE}) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),  # It reads `experts` on the host.
)
_library.define(f"weight_rows(Tensor indices, {_SITE}) -> Tensor")
_WINDOW = "int[] kernel, int[] stride, int[] before, int[] after, int[] dilation, int channel_groups"
_library.define(f"convolution(Tensor x, Tensor? bias, {_WINDOW}, {_SITE}) -> Tensor")

TWIN = "torch twin"


class Kernel(NamedTuple):
    name: str
    linear: Callable[[Tensor, Tensor | None, int, int, Operands, Fused | None], Tensor]
    weight_rows: Callable[[Tensor, int, int, Operands], Tensor] = reference.weight_rows


def laid_out(plain: Operands) -> Operands:
    """A site with plain codes and groups, in the layout that its device's kernel reads."""
    if not plain.codes.is_cpu or plain.codes.is_floating_point():
        return plain
    groups = None if plain.groups is None else packing.tile(plain.groups, 1)
    return plain._replace(codes=packing.tile(plain.codes), groups=groups)


def kernel_for(codes: Tensor) -> Kernel:
    if codes.is_cpu and packing.is_tiled(codes):
        return _native_kernel("cpu")
    if codes.is_cuda and not codes.is_floating_point() and _triton_serves(codes.device):
        return _native_kernel("gpu")
    return Kernel(TWIN, reference.linear)


@functools.cache
def _triton_serves(device: torch.device) -> bool:
    has_triton = importlib.util.find_spec("triton") is not None
    return has_triton and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


@functools.cache
def _native_kernel(package: str) -> Kernel:
    # Numba and Triton are slow to import, and a model needs only one of them.
    module = importlib.import_module(f"qpass.kernels.{package}")
    return Kernel(module.NAME, module.linear, getattr(module, "weight_rows", reference.weight_rows))


def linear(x: Tensor, bias: Tensor | None, start: int, stop: int, site: Operands) -> Tensor:
    """`torch.ops.qpass.linear`. When nothing watches the call it skips the dispatcher, which costs more than a GEMV."""
    if (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or (torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)))
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd._profiler_enabled()
    ):
        return torch.ops.qpass.linear.default(x, bias, start, stop, *site)
    return _run_linear(x, bias, start, stop, site)


def _run_linear(
    x: Tensor, bias: Tensor | None, start: int, stop: int, site: Operands, fused: Fused | None = None
) -> Tensor:
    # Kernels read raw pointers, so what torch's own operators check is checked here.
    if x.shape[-1] != site.multiplier.shape[0]:
        raise ValueError(f"This layer takes {len(site.multiplier)} input channels, but its input is {tuple(x.shape)}")
    if not 0 <= start <= stop <= site.scale.shape[0] or (bias is not None and bias.shape != (stop - start,)):
        raise ValueError(f"Outputs {start} to {stop} do not fit the site's {len(site.scale)} outputs, or the bias")
    device = site.codes.device
    if x.device != device or (bias is not None and bias.device != device):
        raise ValueError(f"This layer is on {device}, but its input or bias is not")
    if not x.is_floating_point():
        raise TypeError(f"A quantized layer takes floating-point input, not {x.dtype}")
    return kernel_for(site.codes).linear(x, bias, start, stop, site, fused)


@torch.library.impl(_library, "linear", "CompositeExplicitAutograd")
def _linear(x: Tensor, bias: Tensor | None, start: int, stop: int, *site: Any) -> Tensor:
    return _run_linear(x, bias, start, stop, Operands(*site))


@torch.library.register_fake("qpass::linear")
def _linear_fake(x: Tensor, bias: Tensor | None, start: int, stop: int, *site: Any) -> Tensor:
    torch._check(x.shape[-1] == Operands(*site).multiplier.shape[0])  # So that a trace fixes the width.
    return x.new_empty(*x.shape[:-1], stop - start)


def _keep_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, ctx.start, ctx.stop, *site = inputs
    ctx.form = site[TENSOR_FIELDS:]
    ctx.save_for_backward(*site[:TENSOR_FIELDS])


def _linear_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Straight through the rounding, to the input and the bias."""
    site = (*ctx.saved_tensors, *ctx.form)
    every_row = torch.arange(ctx.stop - ctx.start, device=gradient.device)
    weight = torch.ops.qpass.weight_rows(every_row, ctx.start, ctx.stop, *site).to(gradient.dtype)
    to_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0) if ctx.needs_input_grad[1] else None
    return gradient @ weight, to_bias, *[None] * (2 + len(site))


torch.library.register_autograd("qpass::linear", _linear_backward, setup_context=_keep_arguments)


def product_arguments(arguments: Sequence[Any]) -> tuple[Any, Any, int, int, Operands, Fused]:
    """The arguments of `linear` or `fused_linear`, as a kernel takes them."""
    x, bias, *fused, start, stop = arguments[: -len(Operands._fields)]
    return x, bias, start, stop, Operands(*arguments[-len(Operands._fields) :]), Fused(*fused)


@torch.library.impl(_library, "fused_linear", "CompositeExplicitAutograd")
def _fused_linear(*arguments: Any) -> Tensor:
    x, bias, start, stop, site, fused = product_arguments(arguments)
    shapes = (x.shape, x.shape[-1:]), (x.shape[-1:],), ((*x.shape[:-1], stop - start),)
    for name, tensor, allowed in zip(Fused._fields, fused[:3], shapes, strict=False):
        if tensor is not None and (tensor.shape not in allowed or tensor.device != x.device):
            raise ValueError(f"The {name} of a fused product must be {tuple(allowed[0])} on {x.device}")
    if fused.function not in FUNCTIONS:
        raise ValueError(f"A fused product's function is one of {FUNCTIONS}, not {fused.function!r}")
    return _run_linear(x, bias, start, stop, site, fused)


@torch.library.register_fake("qpass::fused_linear")
def _fused_linear_fake(*arguments: Any) -> Tensor:
    x, bias, start, stop, site, _ = product_arguments(arguments)
    return _linear_fake(x, bias, start, stop, *site)


@torch.library.impl(_library, "expert_linear", "CompositeExplicitAutograd")
def _expert_linear(x: Tensor, experts: Tensor, outputs: int, start: int, stop: int, *site: Any) -> Tensor:
    """Row `i` of `x` times expert `experts[i]`. Each has `outputs` rows of the range; any other index gives zeros."""
    result = x.new_zeros(len(x), outputs)
    for expert in experts.unique().tolist():
        first = start + expert * outputs
        if start <= first < stop:
            rows = (experts == expert).nonzero().flatten()
            result[rows] = torch.ops.qpass.linear(x[rows], None, first, first + outputs, *site)
    return result


@torch.library.register_fake("qpass::expert_linear")
def _expert_linear_fake(x: Tensor, experts: Tensor, outputs: int, *site: Any) -> Tensor:
    return x.new_empty(x.shape[0], outputs)


@torch.library.impl(_library, "weight_rows", "CompositeExplicitAutograd")
def _weight_rows(indices: Tensor, start: int, stop: int, *site: Any) -> Tensor:
    operands = Operands(*site)
    if not 0 <= start <= stop <= operands.scale.shape[0] or indices.device != operands.codes.device:
        raise ValueError(f"Rows {start} to {stop} do not fit the site, or the indices are not on its device")
    return kernel_for(operands.codes).weight_rows(indices, start, stop, operands)


@torch.library.register_fake("qpass::weight_rows")
def _weight_rows_fake(indices: Tensor, start: int, stop: int, *site: Any) -> Tensor:
    multiplier = Operands(*site).multiplier
    return multiplier.new_empty(*indices.shape, multiplier.shape[0])


def convolution_arguments(arguments: Sequence[Any]) -> tuple[Any, Any, Window, Operands]:
    """The arguments of `convolution`, whose range is always all of the site's outputs."""
    x, bias, *window, _, _ = arguments[: -len(Operands._fields)]
    return x, bias, Window(*window), Operands(*arguments[-len(Operands._fields) :])


@torch.library.impl(_library, "convolution", "CompositeExplicitAutograd")
def _convolution(*arguments: Any) -> Tensor:
    x, bias, window, site = convolution_arguments(arguments)
    if x.ndim != len(window.kernel) + 2 or x.shape[1] != len(site.multiplier):
        raise ValueError(
            f"This convolution takes {len(site.multiplier)} channels over {len(window.kernel)} axes, "
            f"but its input is {tuple(x.shape)}"
        )
    if min(window.output_sizes(x.shape[2:])) < 1:
        raise ValueError(f"An input of {tuple(x.shape)} is too small for a kernel that spans {window.spans}")
    if not x.is_floating_point():
        raise TypeError(f"A quantized layer takes floating-point input, not {x.dtype}")
    if window.groups > 1:
        return convolution.twin(x, bias, window, site)
    return convolution.by_patches(x, window, site, lambda rows, own: _run_linear(rows, bias, 0, len(own.scale), own))


@torch.library.register_fake("qpass::convolution")
def _convolution_fake(*arguments: Any) -> Tensor:
    x, _, window, site = convolution_arguments(arguments)
    torch._check(x.shape[1] == site.multiplier.shape[0])
    return x.new_empty(x.shape[0], site.scale.shape[0], *window.output_sizes(x.shape[2:]))


def _keep_convolution(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, ctx.window, site = convolution_arguments(inputs)
    ctx.sizes, ctx.form = x.shape[2:], site[TENSOR_FIELDS:]
    ctx.save_for_backward(*site[:TENSOR_FIELDS])


def _convolution_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Straight through the rounding, to the input and the bias."""
    window, none = ctx.window, [0] * len(ctx.sizes)
    weight = convolution.filters(Operands(*ctx.saved_tensors, *ctx.form), window).to(gradient.dtype)
    spread = torch.convolution(gradient, weight, None, window.stride, none, window.dilation, True, none, window.groups)
    # Negative padding cuts off the input's own. Places that no stride reached get zeros.
    after = [size + first - got for size, first, got in zip(ctx.sizes, window.before, spread.shape[2:], strict=True)]
    to_input = window._replace(before=[-first for first in window.before], after=after).padded(spread)
    to_bias = gradient.sum([0, *range(2, gradient.ndim)]) if ctx.needs_input_grad[1] else None
    return to_input, to_bias, *[None] * (len(ctx.needs_input_grad) - 2)


torch.library.register_autograd("qpass::convolution", _convolution_backward, setup_context=_keep_convolution)
