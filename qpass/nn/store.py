"""The module that owns a site's codes and scales."""

import sys
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from qpass import ops
from qpass.kernels.operands import TENSOR_FIELDS, Operands
from qpass.kernels.pages import ask_for_huge_pages
from qpass.numerics import packing


class PackedStore(nn.Module):
    """The weights of every layer of one site, stacked. `state_dict()` has them in the plain layout."""

    codes: Tensor
    groups: Tensor | None
    scale: Tensor
    multiplier: Tensor
    qpass_signature: str  # Its form, and its tensors' shapes, dtypes and device, for `backend.guards`.

    def __init__(self, plain: Operands, dtype: torch.dtype) -> None:
        super().__init__()
        self.form: Any = plain[TENSOR_FIELDS:]
        for name in Operands._fields[:TENSOR_FIELDS]:
            self.register_buffer(name, getattr(plain, name))
        # Follows casts in place of the float weights. It is a parameter because that is where code looks for a
        # model's dtype and device, and a model may have no other left.
        self.dtype_probe = nn.Parameter(torch.ones(1, dtype=dtype, device=plain.codes.device), requires_grad=False)
        self._sign()
        self._lay_out()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "form" not in state:  # Pickled by release 0.1.0.
            site = Operands(**state["_buffers"], block=state.pop("block"), input_bits=8 * state.pop("rounds_input"))
            state |= {
                "form": site[TENSOR_FIELDS:],
                "_buffers": dict(zip(site._fields, site[:TENSOR_FIELDS], strict=False)),
            }
        super().__setstate__(state)
        ask_for_huge_pages(self.codes)
        self._sign()

    def operands(self) -> Operands:
        # Straight from the dict, as attribute access on a module is slow, and this runs on every call. By key, or
        # Dynamo would guard the keys' order.
        held: Any = self._buffers
        assert self.qpass_signature  # Reading it makes Dynamo guard it, in place of all that it describes.
        # fmt: off
        return Operands(
            held["codes"], held["scale"], held["offset"], held["shift"], held["multiplier"],
            held["input_scale"], held["input_clip"], held["groups"], *self.form,
        )
        # fmt: on

    def extra_repr(self) -> str:
        bits = 32 if self.codes.is_floating_point() else self.operands().bits
        return f"inputs={len(self.multiplier)}, outputs={len(self.scale)}, bits={bits}"

    def plain_bytes(self) -> int:
        """Without the rows that fill the CPU's last tile."""
        rows = torch.zeros(1, dtype=torch.long, device=self.codes.device)
        return sum(
            packing.gather_rows(held, rows).nbytes * len(self.scale) if name in ("codes", "groups") else held.nbytes
            for name, held in self.named_buffers()
        )

    def _plain(self) -> dict[str, Tensor]:
        held = {"codes": self.codes, "groups": self.groups}
        return {name: packing.plain_rows(rows, 0, len(self.scale)) for name, rows in held.items() if rows is not None}

    def _lay_out(self) -> None:
        """From plain tensors of any stride."""
        self._buffers.update({name: held.contiguous() for name, held in self._buffers.items() if held is not None})
        site = ops.laid_out(self.operands())
        self.codes, self.groups = site.codes, site.groups
        ask_for_huge_pages(self.codes)
        self._sign()

    def _sign(self) -> None:
        tensors = (*self._buffers.items(), *self._parameters.items())
        kinds = [(name, *held.shape, held.dtype, held.device) for name, held in tensors if held is not None]
        self.qpass_signature = sys.intern(repr((self.form, kinds)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def without_cast(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if tensor is self.dtype_probe or result.dtype == tensor.dtype else tensor.to(result.device)

        was_on_cpu = self.codes.is_cpu
        super()._apply(without_cast, recurse)
        if self.codes.is_cpu != was_on_cpu:
            self._buffers.update(self._plain())
            self._lay_out()
        self._sign()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: rows for name, rows in self._plain().items()})
        destination[prefix + "form"] = self._saved_form()

    def _saved_form(self) -> Tensor:
        site = self.operands()
        form = [site.block, site.rounds_input]
        if site.groups is not None or site.input_bits not in (0, 8):
            form += [site.input_bits, site.input_symmetric, site.bits, site.group_size]
        return torch.tensor(form, dtype=torch.int32, device=self.codes.device)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, held in self.named_buffers(prefix.rstrip(".")):
            if name in state and state[name].dtype != held.dtype:
                raise TypeError(f"{name} must be {held.dtype}, but the state dict has {state[name].dtype}")
        if (form := state.pop(prefix + "form", None)) is not None:
            (block, *saved), (own_block, *own) = form.tolist(), self._saved_form().tolist()
            # An online rotation is the store's own affair, whatever its size. A folded one is the whole model's.
            is_online = (
                min(block, own_block) > 1
                and block in (16, 32, 64, 128)
                and packing.padded(len(self.multiplier)) % block == 0
            )
            if saved != own or not (block == own_block or is_online):
                raise ValueError(f"{prefix.rstrip('.')} was saved from a model with another recipe or target")
            self.form = (block, *self.form[1:])
        self._buffers.update(self._plain())
        try:
            super()._load_from_state_dict(state, prefix, *rest)
        finally:
            self._lay_out()


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(module, PackedStore) for module in model.modules())
