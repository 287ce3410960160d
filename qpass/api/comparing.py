"""`compare`: several recipes on one model."""

import dataclasses
import gc
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from qpass.api.examining import exam_for
from qpass.api.quantizing import quantize
from qpass.evidence import provenance
from qpass.evidence.budget import Budget
from qpass.evidence.compare import Bench, Comparison, Row, ranked
from qpass.evidence.evaluate import Exam, evaluate
from qpass.evidence.profile import Profile, check_no_overlap
from qpass.evidence.summary import has_record
from qpass.graph.batches import samples_from
from qpass.graph.setup import covered, uncompiled
from qpass.recipe import Recipe, Target, preset, resolve

Entry = dict[str, Any] | nn.Module  # The arguments of `quantize`, or its result.

_OWN_ARGUMENTS = ("recipe", "calibration", "skip", "target", "bits", "max_kl", "held_out", "weight_bits")


def compare(
    model: nn.Module,
    recipes: Iterable[str | Recipe] | Mapping[str, Any],
    *,
    data: Any,
    calibration: Any = None,
    tokenizer: Any = None,
    example_inputs: Any = None,
    skip: Iterable[str] = (),
    target: Target = "torch",
    device: Any = None,
    max_kl: float | None = None,
    repeats: int = 5,
) -> Comparison:
    """Rank recipes by speed at matched quality. One quantized model is in memory at a time.

    Args:
        recipes: presets' names or `Recipe`s; or a mapping from titles to those, to dicts of `quantize`'s arguments,
            or to models that are quantized already.
        data: to score and time on. The arguments from `calibration` to `device` are those of `quantize`.
        max_kl: the quality to match. A recipe that misses it is raised by `quantize(..., max_kl=)`.
        repeats: the timed turns of each model.
    """
    plain = uncompiled(model)
    if has_record(plain):
        raise ValueError("compare takes the float model. Put a quantized one among the recipes, under a title")
    if type(repeats) is not int or repeats < 1:
        raise ValueError(f"repeats= takes a positive whole number, not {repeats!r}")
    Budget(None, max_kl, None)
    shared = {"calibration": _kept(calibration), "tokenizer": tokenizer, "example_inputs": example_inputs}
    shared |= {"recipe": "w8a8", "skip": _kept(skip), "target": target, "device": device}
    entries = {title: _entry(title, given, shared) for title, given in _titled(recipes).items()}
    exam = exam_for(plain, data, tokenizer)
    _refuse_the_impossible(entries, plain, exam)
    bench, rows = Bench(model, exam, repeats), []
    for title, entry in entries.items():
        rows.append(_measured(title, entry, model, exam, bench, max_kl))
        gc.collect()  # A model refers to itself.
    return Comparison(ranked(rows, max_kl), bench.reference_row(), max_kl)


def _measured(title: str, entry: Entry, model: nn.Module, exam: Exam, bench: Bench, max_kl: float | None) -> Row:
    def row_of(quantized: nn.Module) -> Row:
        return bench.row(title, quantized, evaluate(quantized, model, exam))

    row = row_of(entry if isinstance(entry, nn.Module) else quantize(model, **entry))
    if max_kl is None or row.meets(max_kl):
        return row
    if isinstance(entry, nn.Module) or entry.get("bits") is not None or entry.get("max_kl") is not None:
        return _not_raised(row, "it was given with its precisions, or with a budget of its own")
    gc.collect()
    to_budget: dict[str, Any] = entry | {"max_kl": max_kl}
    try:
        raised = quantize(model, **to_budget)
    except ValueError as error:
        return _not_raised(row, str(error))
    return dataclasses.replace(row_of(raised), is_raised=True)


def _not_raised(row: Row, reason: str) -> Row:
    return dataclasses.replace(row, remarks=(*row.remarks, f"not raised: {reason}"))


def _titled(recipes: Any) -> dict[str, Any]:
    if isinstance(recipes, Mapping):
        titled = {str(title): given for title, given in recipes.items()}
    else:
        titled = {}
        for number, given in enumerate([recipes] if isinstance(recipes, str | Recipe) else recipes, 1):
            if isinstance(given, nn.Module | Mapping):
                raise TypeError("A model, or a dict of arguments, needs a title: pass recipes= as a mapping")
            title = given if isinstance(given, str) else preset(given).format
            titled[f"{title} ({number})" if title in titled else title] = given
    if not titled:
        raise ValueError("There are no recipes to compare")
    return titled


def _entry(title: str, given: Any, shared: dict[str, Any]) -> Entry:
    if isinstance(given, nn.Module):
        if not has_record(uncompiled(given)):
            raise ValueError(f"The model {title!r} is not a result of qpass.quantize")
        return given
    own = given if isinstance(given, Mapping) else {"recipe": given}
    if unknown := own.keys() - _OWN_ARGUMENTS:
        raise ValueError(f"The recipe {title!r} cannot have {sorted(unknown)}. It may have {list(_OWN_ARGUMENTS)}")
    return shared | {name: _kept(value) for name, value in own.items()}


def _kept(value: Any) -> Any:
    """The same items however often it is read."""
    if isinstance(value, Mapping):
        return {name: _kept(part) for name, part in value.items()}
    is_stream = isinstance(value, Iterator | DataLoader) or (
        isinstance(value, Iterable) and not isinstance(value, Sized)
    )
    return list(value) if is_stream else value


def _refuse_the_impossible(entries: dict[str, Entry], model: nn.Module, exam: Exam) -> None:
    checked: set[int] = set()
    for title, entry in entries.items():
        try:
            if isinstance(entry, nn.Module):
                if known := (provenance.manifest_of(uncompiled(entry)) or {}).get("calibration"):
                    check_no_overlap(Profile.from_dict(known["profile"]), list(exam.samples), "data")
                continue
            _check_arguments(entry, model, exam)
            calibration = entry["calibration"]
            is_given = calibration is not None and not (isinstance(calibration, str) and calibration == "self")
            if is_given and id(calibration) not in checked:
                samples = samples_from(calibration, "calibration", model, exam.adapter, exam.tokenizer)
                checked.add(id(calibration))
                check_no_overlap(Profile.of(samples), list(exam.samples), "data")
        except ValueError as error:
            raise ValueError(f"The recipe {title!r} cannot be compared: {error}") from None


def _check_arguments(entry: dict[str, Any], model: nn.Module, exam: Exam) -> None:
    has_data, skip = entry["calibration"] is not None, entry["skip"]
    recipe = resolve(entry["recipe"], entry["target"], has_data, exam.adapter.knows_paths(model))
    budget = Budget(entry.get("bits"), entry.get("max_kl"), entry.get("weight_bits"))
    if budget.max_kl is not None and not has_data and entry.get("held_out") is None:
        raise ValueError("max_kl= is measured on data: pass calibration=")
    for pattern in [skip] if isinstance(skip, str) else skip:
        covered(pattern, model, "skip=")
    for pattern, _ in recipe.overrides:
        covered(pattern, model, "Recipe.overrides")
