"""Start a program from a user's model: a private copy, the names to skip, and inputs to trace."""

import copy
import fnmatch
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import nn

from qpass.graph.adapter import Adapter, Call
from qpass.graph.program import Program
from qpass.recipe import Recipe, settle

Model = TypeVar("Model", bound=nn.Module)

_STALE = object()
_TOKENS_FOR_SMOOTHING, _TOKENS_FOR_GPTQ = 1024, 4096


def start_program(
    model: nn.Module,
    adapter: Adapter,
    recipe: Recipe,
    example: Call | None,
    data: Callable[[nn.Module], list[Call]],
    skip: Mapping[str, str],
    device: torch.device | None,
) -> Program:
    """`data` gives the calibration batches, which it may draw from the private copy. `skip` has reasons by pattern."""
    originals, model = set(model.parameters()), private_copy(model)
    names: dict[nn.Parameter, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    skipped_names = {name: why for pattern, why in skip.items() for name in covered(pattern, model, "skip=")}
    skipped = {p: skipped_names[name] for p, aliases in names.items() for name in aliases if name in skipped_names}
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            skipped |= dict.fromkeys(module.parameters(), "inside a TorchScript module")
    overrides = [(set(covered(name, model, "Recipe.overrides")), dict(change)) for name, change in recipe.overrides]
    batches = data(model)
    program = Program(model, adapter, recipe, device, example, batches, bool(batches), skipped, dict(names), originals)

    inferred = _working_example(program) if example is None or not batches else None
    if example := example or inferred or next(iter(batches), None):
        program.example = adapter.for_analysis(model, example)
    program.heads = set(adapter.heads(model))

    @functools.cache
    def settled(chosen: tuple[int, ...], is_head: bool) -> Recipe:
        own = recipe.for_layer([overrides[index][1] for index in chosen], is_head)
        return settle(own, bool(batches), inferred is not None)

    for parameter, aliases in names.items():
        chosen = tuple(index for index, (named, _) in enumerate(overrides) if not named.isdisjoint(aliases))
        program.recipes[parameter] = settled(chosen, parameter in program.heads)
    if batches:
        _top_up(program)
    else:
        _stand_in(program, inferred is not None)
    if program.example is None:
        program.notes.append(
            "No example input, so no graph: only torch's own linear and attention layers were found, each as a site of "
            "its own, and nothing is folded. Pass example_inputs= or calibration= for the rest."
        )
    return program


def _top_up(program: Program) -> None:
    """Coarse weights fit their data so closely that other kinds of text suffer. Random tokens keep them general."""
    recipes = set(program.recipes.values())
    is_coarse = any(recipe.has_coarse_weights for recipe in recipes)
    if is_coarse and program.recipe.rounding == "auto" and all(recipe.activations != "static" for recipe in recipes):
        given = program.adapter.count_tokens(program.model, program.data)
        if given is not None and _working_example(program):
            added = program.adapter.stand_in_data(program.model, max(_TOKENS_FOR_SMOOTHING, _TOKENS_FOR_GPTQ - given))
            program.data = [*program.data, *added]


def _stand_in(program: Program, is_possible: bool) -> None:
    recipes = set(program.recipes.values())
    has_gptq = any(recipe.rounding == "gptq" for recipe in recipes)
    if has_gptq or any(recipe.smoothing is not None for recipe in recipes):
        tokens = _TOKENS_FOR_GPTQ if has_gptq else _TOKENS_FOR_SMOOTHING
        program.data = program.adapter.stand_in_data(program.model, tokens) if is_possible else []
        source = "smoothing comes from random input" if program.data else "nothing is smoothed"
        effect = "random input stands in for it" if has_gptq else f"{source}, and weights are rounded to nearest"
        program.notes.append(f"No calibration data: {effect}.")


def uncompiled(model: Model) -> Model:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not a {type(model).__name__}")
    return getattr(model, "_orig_mod", model)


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


def covered(pattern: str, model: nn.Module, argument: str) -> list[str]:
    """The parameters under what `pattern` names: by its whole path, or else by the end of its path."""
    parameters = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    paths = [*(name for name, _ in model.named_modules(remove_duplicate=False) if name), *parameters]
    matches = fnmatch.filter(paths, pattern) or fnmatch.filter(paths, f"*.{pattern}")
    if not matches:
        raise ValueError(f"{argument} has {pattern!r}, which matches no module of this model")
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
