"""Start a program from a user's model: a private copy, the names to skip, and inputs to trace."""

import copy
import fnmatch
import inspect
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import nn

from qpass.graph.adapter import Adapter, Call
from qpass.graph.program import Program
from qpass.recipe import Recipe

_STALE = object()


def start_program(
    model: nn.Module,
    adapter: Adapter,
    recipe: Recipe,
    example: Call | None,
    data: list[Call],
    skip: Iterable[str],
    device: torch.device | None,
) -> Program:
    originals, model = set(model.parameters()), private_copy(model)
    names: dict[nn.Parameter, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    skipped_names = {name for pattern in skip for name in _covered(pattern, model)}
    skipped = {p: "skipped" for p, aliases in names.items() if not skipped_names.isdisjoint(aliases)}
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            skipped |= dict.fromkeys(module.parameters(), "inside a TorchScript module")
    program = Program(model, adapter, recipe, device, example, data, bool(data), skipped, dict(names), originals)

    inferred = _working_example(program) if example is None or not data else None
    if example := example or inferred or next(iter(data), None):
        program.example = adapter.for_analysis(model, example)
    if not data and recipe.smoothing is not None:
        program.data = adapter.stand_in_data(model) if inferred else []
        source = "smoothing comes from random input" if program.data else "nothing is smoothed"
        program.notes.append(f"No calibration data: {source}, and weights are rounded to nearest.")
    if program.example is None:
        program.notes.append(
            "No example input, so no graph: only torch's own linear and attention layers were found, each as a site of "
            "its own, and nothing is folded. Pass example_inputs= or calibration= for the rest."
        )
    return program


def private_copy(model: nn.Module, shares_weights: bool = False) -> nn.Module:
    """A copy in eval mode that runs its own weights, uncompiled.

    With `shares_weights` its parameters are views of the original's. It must not run: a model may write to them.
    """
    memo: dict[int, object] = {}
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter:
            data = parameter.data if shares_weights and not parameter.is_inference() else parameter.detach().clone()
            memo[id(parameter)] = nn.Parameter(data.data, parameter.requires_grad)
    for value in (value for module in model.modules() for value in vars(module).values()):
        if _is_compiled_method(value):
            memo[id(value)] = _STALE  # A function that holds the original module, which `deepcopy` would share.
        elif isinstance(value, torch.Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()  # As pruning leaves; `deepcopy` refuses it.
    twin = copy.deepcopy(model, memo)
    for module in twin.modules():
        for name in [name for name, value in vars(module).items() if value is _STALE]:
            del vars(module)[name]
    return twin.eval()


def _is_compiled_method(value: object) -> bool:
    return inspect.isfunction(value) and hasattr(value, "_torchdynamo_orig_callable")


def _covered(pattern: str, model: nn.Module) -> list[str]:
    """The parameters under what `pattern` names: by its whole path, or else by the end of its path."""
    parameters = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    paths = [*(name for name, _ in model.named_modules(remove_duplicate=False) if name), *parameters]
    matches = fnmatch.filter(paths, pattern) or fnmatch.filter(paths, f"*.{pattern}")
    if not matches:
        raise ValueError(f"skip= has {pattern!r}, which matches no module of this model")
    prefixes = tuple(f"{match}." for match in matches)
    return [name for name in parameters if f"{name}.".startswith(prefixes)]


def _working_example(program: Program) -> Call | None:
    """An inferred example is a guess, so it counts only if the model runs on it."""
    try:
        if (example := program.adapter.example(program.model)) is not None:
            with torch.no_grad():
                example.run(program.model)
    except Exception as error:
        program.notes.append(f"The inferred example input did not run ({type(error).__name__}: {error}).")
        return None
    return example
