"""The module that owns a site's codes and scales."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from qpass import ops
from qpass.kernels.operands import Operands
from qpass.numerics import packing


class PackedStore(nn.Module):
    """The weights of every layer of one site, stacked. `state_dict()` has them in the plain layout."""

    codes: Tensor
    scale: Tensor
    offset: Tensor
    shift: Tensor
    multiplier: Tensor
    input_scale: Tensor | None

    def __init__(self, plain: Operands, dtype: torch.dtype) -> None:
        super().__init__()
        self.block, self.rounds_input = plain.block, plain.rounds_input
        self.register_buffer("codes", ops.laid_out(plain.codes.contiguous()))
        for name in ("scale", "offset", "shift", "multiplier", "input_scale"):
            tensor = getattr(plain, name)
            self.register_buffer(name, None if tensor is None else tensor.float().contiguous())
        # Follows casts in place of the float weights. It is a parameter because that is where code looks for a
        # model's dtype and device, and a model may have no other left.
        self.dtype_probe = nn.Parameter(torch.ones(1, dtype=dtype, device=plain.codes.device), requires_grad=False)

    def operands(self) -> Operands:
        # Straight from the dict, as attribute access on a module is slow, and this runs on every call.
        return Operands(*self._buffers.values(), self.block, self.rounds_input)  # type: ignore[arg-type, call-arg]

    def plain_codes(self) -> Tensor:
        return packing.plain_rows(self.codes, 0, len(self.scale))

    def extra_repr(self) -> str:
        return f"inputs={len(self.shift)}, outputs={len(self.scale)}, codes={self.codes.dtype}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def without_cast(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if tensor is self.dtype_probe or result.dtype == tensor.dtype else tensor.to(result.device)

        was_on_cpu = self.codes.is_cpu
        super()._apply(without_cast, recurse)
        if self.codes.is_cpu != was_on_cpu:
            self.codes = ops.laid_out(self.plain_codes())
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "codes"] = self.plain_codes()
        destination[prefix + "form"] = self._form()

    def _form(self) -> Tensor:
        return torch.tensor([self.block, self.rounds_input], dtype=torch.int32, device=self.codes.device)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, held in self.named_buffers(prefix.rstrip(".")):
            if name in state and state[name].dtype != held.dtype:
                raise TypeError(f"{name} must be {held.dtype}, but the state dict has {state[name].dtype}")
        if (form := state.pop(prefix + "form", None)) is not None and form.tolist() != self._form().tolist():
            raise ValueError(f"{prefix.rstrip('.')} was saved from a model with another recipe or target")
        self.codes = self.plain_codes()
        try:
            super()._load_from_state_dict(state, prefix, *rest)
        finally:
            # With `assign=True` these are the caller's tensors, of any stride.
            self._buffers.update({name: tensor.contiguous() for name, tensor in self.named_buffers()})
            self.codes = ops.laid_out(self.codes)
