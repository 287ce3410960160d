"""`quantize`: once by a recipe, or several times in search of a budget."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from qpass import pipeline
from qpass.api.arguments import example_from
from qpass.corpus import Corpus
from qpass.evidence import hashes, provenance
from qpass.evidence.budget import Budget, Search, held_out_split
from qpass.evidence.manifest import Manifest, attach_manifest, recipe_fields, source_of
from qpass.evidence.profile import Profile, check_no_overlap
from qpass.evidence.summary import PROTECTED, attach_record, stored_bytes
from qpass.evidence.text import json_ready
from qpass.exporters.inputs import remember_inputs
from qpass.graph.adapter import Adapter, Call
from qpass.graph.batches import Sample, samples_from
from qpass.graph.setup import Model, private_copy, start_program, uncompiled
from qpass.integrations import adapter_for
from qpass.passes import folding
from qpass.recipe import Recipe, Target, preset, resolve


def quantize(
    model: Model,
    recipe: str | Recipe | Manifest = "w8a8",
    *,
    calibration: Any = None,
    tokenizer: Any = None,
    example_inputs: Any = None,
    skip: Iterable[str] = (),
    target: Target = "torch",
    device: torch.device | str | None = None,
    inplace: bool = False,
    bits: float | None = None,
    max_kl: float | None = None,
    held_out: Any = None,
    weight_bits: Iterable[int] | None = None,
) -> Model:
    """A model of the same class whose weight products run on packed integer codes.

    Args:
        recipe: a preset's name ("w8a8", "w8a8-static", "w8a16", "w4a16", "w4a8", "w4a4") or a `Recipe`; or a
            `Manifest`, to make its model again.
        calibration: batches of what the model takes; or strings, chat conversations, a file or a `Corpus`, with
            `tokenizer`; or "self", for a language model to write its own.
        example_inputs: one small batch to trace, where none can be inferred.
        skip: module names or globs to leave in float.
        target: where the model will run.
        device: where to calibrate. The result lies where the model did.
        inplace: change `model` itself and not a copy. After an error it is as it was.
        bits: mix precisions for the best model of at most so many bits a weight.
        max_kl: mix precisions for the smallest model within this KL divergence on `held_out`.
        held_out: data for `max_kl`. By default, a quarter of `calibration` is kept back for it.
        weight_bits: the widths that `bits` or `max_kl` may choose from.
    """
    model, budget = uncompiled(model), Budget(bits, max_kl, weight_bits)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("A TorchScript module cannot be quantized. Start from the Python model")
    if max_kl is None and held_out is not None:
        raise ValueError("held_out= serves max_kl=")
    adapter, patterns = adapter_for(model), [skip] if isinstance(skip, str) else list(skip)
    example, place = example_from(example_inputs, model, adapter), None if device is None else torch.device(device)
    job = _Job(model, adapter, calibration, tokenizer, example, patterns, target, place)
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        result: Any
        if isinstance(recipe, Manifest):
            if budget or patterns or target not in ("torch", recipe.target):
                raise ValueError("A manifest has its own skip=, target= and budget")
            result = _reproduce(recipe, job, inplace)
        elif budget:
            result = _to_budget(preset(recipe), budget, held_out, job, inplace)
        else:
            result = job.run(preset(recipe), inplace=inplace)
    return result


@dataclasses.dataclass(frozen=True)
class _Job:
    model: nn.Module
    adapter: Adapter
    calibration: Any
    tokenizer: Any
    example: Call | None
    skip: list[str]
    target: Target
    device: torch.device | None

    def resolve(self, recipe: Recipe) -> Recipe:
        return resolve(recipe, self.target, self.calibration is not None, self.adapter.knows_paths(self.model))

    @property
    def writes_own_data(self) -> bool:
        return isinstance(self.calibration, str) and self.calibration == "self"

    def samples(self, private: Callable[[], nn.Module] | None = None) -> list[Sample]:
        """`private` gives a copy of the model that may be run."""
        if self.writes_own_data:
            writer = private() if private else private_copy(self.model)
            return list(map(Sample, self.adapter.own_samples(writer, self.tokenizer)))
        if self.calibration is None:
            return []
        return samples_from(self.calibration, "calibration", self.model, self.adapter, self.tokenizer)

    def run(
        self, recipe: Recipe, protected: Sequence[str] = (), samples: list[Sample] | None = None, inplace: bool = False
    ) -> nn.Module:
        model, resolved = self.model, self.resolve(recipe)
        used: list[Sample] = []

        def data(private: nn.Module) -> list[Call]:
            used.extend(self.samples(lambda: private) if samples is None else samples)
            return [sample.call for sample in used]

        skipped = dict.fromkeys(protected, PROTECTED) | dict.fromkeys(self.skip, "skipped")
        program = start_program(model, self.adapter, resolved, self.example, data, skipped, self.device)
        request: dict[str, Any] = {
            "source": source_of(model, program),
            "recipe": recipe_fields(recipe),
        } | self._described(used)
        if request["calibration"] and request["calibration"]["profile"]["chat_share"] == 0:
            program.notes.append("The tokenizer has a chat template, but no calibration sample is in it.")
        result, float_bytes = model if inplace else private_copy(model, shares_weights=True), stored_bytes(model)
        pipeline.run(program, result)
        attach_record(program, result, float_bytes)
        weights = (weight for site in program.sites for weight in site.weights)
        folds = {name: folding.history(weight.parameter) for weight in weights for name in weight.names}
        attach_manifest(result, program, folds, **request)
        remember_inputs(result, program.example)
        self.adapter.finish(result)
        return result

    def _described(self, samples: list[Sample]) -> dict[str, Any]:
        corpus = self.calibration.describe() if isinstance(self.calibration, Corpus) else None
        data = {"corpus": "self" if self.writes_own_data else corpus}
        return {
            "target": self.target,
            "skip": self.skip,
            "budget": None,
            "calibration": data | {"profile": Profile.of(samples, self.tokenizer).to_dict()} if samples else None,
            "tokenizer": None if self.tokenizer is None else hashes.tokenizer_hashes(self.tokenizer),
        }


def _to_budget(recipe: Recipe, budget: Budget, held_out: Any, job: _Job, inplace: bool) -> nn.Module:
    job.resolve(recipe)
    if budget.max_kl is not None and held_out is None and job.calibration is None:
        raise ValueError('max_kl= is measured on data: pass calibration=, which may be "self", or held_out=')
    samples = job.samples()
    judged: list[Sample] = []
    is_split = budget.max_kl is not None and held_out is None
    if is_split:
        samples, judged = held_out_split(samples)
    elif held_out is not None:
        judged = samples_from(held_out, "held_out", job.model, job.adapter, job.tokenizer)
        if samples:
            check_no_overlap(Profile.of(samples), judged, "held_out")
    search = Search(job.model, job.adapter, recipe, job.resolve, job.run, samples)
    menu = search.menu(budget, samples or judged or ([] if job.example is None else [Sample(job.example)]))
    if budget.max_kl is None:
        assert budget.bits is not None
        choice, result, facts = search.best_within(budget.bits, menu)
    else:
        choice, result, facts = search.cheapest_under(budget.max_kl, menu, judged)
    if inplace:  # Only now is it known that nothing will be refused.
        result = job.run(choice.recipe, choice.protected, samples, inplace=True)
    provenance.note(result, budget=json_ready(facts | {"protected": choice.protected, "is_split": is_split}))
    return result


def _reproduce(manifest: Manifest, job: _Job, inplace: bool) -> nn.Module:
    manifest.check(job.model, job.tokenizer)
    known, budget = manifest.calibration or {}, manifest.budget or {}
    calibration = "self" if known.get("corpus") == "self" and job.calibration is None else job.calibration
    job = dataclasses.replace(job, calibration=calibration, skip=manifest.skip, target=manifest.target)  # type: ignore[arg-type]
    samples = job.samples()
    if budget.get("is_split") and samples:
        samples, _ = held_out_split(samples)
    given, wanted = Profile.of(samples).hash if samples else None, known.get("profile", {}).get("hash")
    if given != wanted and not (job.writes_own_data and known.get("corpus") == "self"):
        was, now = (f"the hash {value[:12]}" if value else "none" for value in (wanted, given))
        raise ValueError(f"This is not the manifest's calibration data: it had {was}, and calibration= has {now}")
    result = job.run(manifest.to_recipe(), budget.get("protected", ()), samples, inplace)
    provenance.note(result, budget=manifest.budget)
    if hashes.codes_hash(result) != manifest.state["codes"]:
        cause = "other example_inputs, or the float arithmetic of other hardware, threads or versions"
        warnings.warn(f"The codes are not the manifest's own. The cause may be {cause}", stacklevel=3)
    return result
