"""What qpass asks about a family of models. This base class answers for a plain `nn.Module`."""

import dataclasses
import dis
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from qpass.graph.decoder import Decoder

Path = Callable[[nn.Module], Any]


class Call(NamedTuple):
    """The arguments of one forward pass."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[Tensor]:
        return tensors_in(self)

    def copy_to(self, device: torch.device) -> "Call":
        """Always a copy, since a model may write to its input."""
        return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().to(device, copy=True), self)

    def run(self, model: nn.Module) -> Any:
        args, kwargs = self.copy_to(device_of(model))
        return model(*args, **kwargs)


def tensors_in(value: Any) -> list[Tensor]:
    found = []
    for leaf in pytree.tree_leaves(value):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif dataclasses.is_dataclass(type(leaf)):
            found += tensors_in([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
    return found


def logits_in(result: Any) -> Tensor:
    logits = getattr(result, "logits", None)
    return tensors_in(result)[0] if logits is None else logits


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


class Adapter:
    # Libraries whose modules have no path that `paths` leaves unchecked, and whose hooks belong to the model.
    trusted_packages: tuple[str, ...] = ("torch", "qpass")

    def example(self, model: nn.Module) -> Call | None:
        """A small valid input, if one can be inferred."""
        return None

    def stand_in_data(self, model: nn.Module, tokens: int) -> list[Call]:
        """Made-up input that shows which channels run large: about so many tokens, if the model reads text."""
        return []

    def count_tokens(self, model: nn.Module, data: list[Call]) -> int | None:
        """None unless the model reads text."""
        return None

    def own_samples(self, model: nn.Module, tokenizer: Any) -> list[Call]:
        """Text that the model writes itself."""
        raise ValueError(
            f'calibration="self" needs a decoder-only language model of transformers, not a {type(model).__name__}'
        )

    def heads(self, model: nn.Module) -> list[nn.Parameter]:
        """The weights of the output layers: here, of the last linear layer if it scores an embedding table's rows."""
        tables = {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}
        last = [module for module in model.modules() if isinstance(module, nn.Linear)][-1:]
        tied = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
        return [*tied, *(module.weight for module in last if module.out_features in tables)]  # type: ignore[list-item]

    def prepare(self, model: nn.Module, call: Call) -> Call:
        """A user's batch, as it should be run."""
        return call

    def for_export(self, model: nn.Module, example: Call) -> Call:
        """The example with the inputs and outputs that an exported graph should have."""
        return example

    def decoder(self, model: nn.Module, example: Call | None) -> Decoder | None:
        """None unless the model writes text from tokens, and the example, if any, has nothing else."""
        return None

    def for_analysis(self, model: nn.Module, call: Call) -> Call:
        """The call, asking for every output that a fold has to leave as it is."""
        return call

    def knows_paths(self, model: nn.Module) -> bool:
        """Whether `paths` covers the ways that this model is run."""
        return False

    def context_length(self, model: nn.Module) -> int | None:
        """The most tokens that the model takes at once, if known."""
        return None

    def paths(self, model: nn.Module, example: Call) -> list[Path]:
        """The ways of running the model whose results a rewrite must keep."""
        return [example.run]

    def next_tokens(self, model: nn.Module, call: Call, logits: Tensor) -> Tensor | None:
        """For a language model, the token that each leading position of `logits` should predict."""
        tokens = call.tensors()[0]
        is_text = not tokens.is_floating_point() and logits.ndim == 3 and tokens.shape == logits.shape[:2]
        return tokens[:, 1:] if is_text and tokens.max() < logits.shape[-1] else None

    def whole_logits(self, model: nn.Module, call: Call) -> Tensor:
        logits = logits_in(call.run(model))
        is_one_a_row = logits.ndim == 1 and logits.shape == call.tensors()[0].shape[:-1][:1]
        return logits[:, None] if is_one_a_row else torch.atleast_2d(logits)

    def logits(self, model: nn.Module, call: Call, rows: int) -> tuple[torch.Size, Iterable[Tensor]]:
        """Their shape, and so many rows of them at a time."""
        logits = self.whole_logits(model, call)
        return logits.shape, logits.flatten(0, -2).split(rows)

    def class_numbers(self, model: nn.Module) -> dict[str, int]:
        """By each class's name, for a classifier that has them."""
        return {}

    def source(self, model: nn.Module) -> dict[str, str | None]:
        """Where the float model came from."""
        return {"name": None, "revision": None}

    def finish(self, model: nn.Module) -> None:
        """Last touches to the quantized model."""

    def unseen_code(self, model: nn.Module) -> str | None:
        """Why the model may have a path that one trace does not show, or None if it cannot."""
        for kind in dict.fromkeys(base for module in model.modules() for base in type(module).__mro__):
            if kind is object or self._is_trusted(kind):
                continue
            for name, member in vars(kind).items():
                method = getattr(member, "__func__", member)  # A static or class method's function.
                if not inspect.isfunction(method) or name in ("__init__", "extra_repr", "reset_parameters"):
                    continue
                if name != "forward" and not name.startswith("_"):
                    return f"{kind.__name__}.{name} was not traced"
                if self._branches(inspect.unwrap(method), set()):
                    return f"{kind.__name__}.{name} has branches that a trace does not show"
        return None

    def _branches(self, function: Any, seen: set[Any]) -> bool:
        """Whether the function, or one that it names, has a conditional jump."""
        seen.add(function)
        if any("JUMP" in step.opname and "_IF_" in step.opname for step in dis.Bytecode(function)):
            return True
        scope = inspect.getclosurevars(function)
        helpers = filter(inspect.isfunction, (*scope.globals.values(), *scope.nonlocals.values()))
        return any(self._branches(f, seen) for f in helpers if f not in seen and not self._is_trusted(f))

    def is_watched(self, module: nn.Module) -> bool:
        """Whether a user's code sees what goes into or out of this module."""
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        return "forward" in vars(module) or not all(map(self._is_trusted, hooks))

    def _is_trusted(self, code: Any) -> bool:
        return (getattr(code, "__module__", None) or "").partition(".")[0] in self.trusted_packages
