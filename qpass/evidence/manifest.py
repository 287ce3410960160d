"""How a quantized model was made, and what is known of it: enough to make it again."""

import copy
import dataclasses
import functools
import importlib.metadata
import json
import os
import platform
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qpass.evidence import hashes, provenance
from qpass.evidence.sites import Sites, StoredLayer
from qpass.evidence.summary import summarize
from qpass.evidence.text import json_ready
from qpass.files import replace_text
from qpass.graph.program import Program
from qpass.graph.setup import uncompiled
from qpass.nn import QuantizedFilters, QuantizedWeight
from qpass.recipe import Recipe

VERSION = 1
_LIBRARIES = ("torch-qpass", "torch", "numba", "triton", "transformers")


@dataclass(frozen=True, repr=False)
class Manifest:
    """Its fields are JSON values. docs/manifest.md describes them."""

    version: int
    source: dict[str, Any]
    recipe: dict[str, Any]
    target: str
    skip: list[str]
    budget: dict[str, Any] | None
    calibration: dict[str, Any] | None
    tokenizer: dict[str, Any] | None
    tensors: dict[str, dict[str, int]]
    layers: dict[str, dict[str, Any]]
    protected: dict[str, str]
    size: dict[str, float]
    state: dict[str, str]
    environment: dict[str, Any]
    baseline: str
    evaluation: dict[str, Any] | None = None
    gate: dict[str, Any] | None = None

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def to_recipe(self) -> Recipe:
        return Recipe(**self.recipe)

    def save(self, path: str | os.PathLike[str]) -> None:
        replace_text(path, json.dumps(vars(self), indent=1, allow_nan=False))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Manifest":
        try:
            values = json.loads(Path(path).read_bytes())
            if values["version"] != VERSION:
                raise ValueError(f"it has the format {values['version']!r}, and this release reads {VERSION}")
            return cls(**values)
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{path} cannot be read as a qpass manifest: {error}") from None

    def check(self, model: nn.Module | None = None, tokenizer: Any = None) -> None:
        """Raises unless these are the float model and the tokenizer that were quantized."""
        plain = None if model is None else uncompiled(model)
        if findings := provenance.source_findings(vars(self), plain, tokenizer):
            raise ValueError("; ".join(map(str, findings)))

    def attach(self, model: nn.Module) -> None:
        """Give it back to a quantized model whose tensors were loaded without it."""
        known, state = provenance.manifest_of(model), provenance.state_of(model)
        if not provenance.is_same_state(self.state, state):
            raise ValueError("This manifest is of another model: the hashes of their tensors differ")
        if known is not None and provenance.is_same_state(known["state"], state):
            provenance.note(model, **self.to_dict())
        else:
            provenance.attach(model, self.to_dict(), None)

    def __repr__(self) -> str:
        source, data, gate = self.source, self.calibration, self.gate
        formats = (
            f"{kind}: {', '.join(f'{n} {form}' for form, n in own.items())}" for kind, own in self.tensors.items()
        )
        lines = {
            "source": f"{source['name'] or source['class']}, weights {source['weights_hash'][:12]}",
            "tensors": "; ".join(formats),
            "calibration": f"{data['profile']['samples']} samples, {data['profile']['hash'][:12]}" if data else "none",
            "kernels": ", ".join(self.environment["kernels"]),
            "gate": "none" if gate is None else gate["status"],
        }
        return "\n".join(f"{name}: {text}" for name, text in lines.items())


def source_of(model: nn.Module, program: Program) -> dict[str, Any]:
    dtype = next((str(p.dtype).removeprefix("torch.") for p in model.parameters() if p.is_floating_point()), None)
    facts = {"class": type(model).__name__, "dtype": dtype, "weights_hash": hashes.weights_hash(model)}
    return program.adapter.source(model) | facts


def attach_manifest(model: nn.Module, program: Program, folds: provenance.Folds, **request: Any) -> None:
    """`request` has the sections that say what was asked for."""
    summary, source = summarize(model), request["source"]
    clip_rates = {site.name: site.clip_rate for site in program.sites}
    clip_rates |= {layer.name: layer.clip_rate for layer in program.unsigned.values()}
    recipes = {name: program.recipes[parameter] for parameter, names in program.names.items() for name in names}
    stored = [layer for site in Sites(model) for layer in site.layers]
    protected = {name: "; ".join(layer.remarks) for name, layer in summary.layers.items() if layer.site is None}
    tensors: dict[str, Counter[str]] = {}
    for layer in stored:
        tensors.setdefault(_tensor_class(layer, model, program), Counter())[layer.layer.format] += 1
    origin = " at revision ".join(filter(None, (source["name"] or f"your {source['class']}", source["revision"])))
    manifest = Manifest(
        version=VERSION,
        tensors={
            **tensors,
            "other": {"float": sum(not n.endswith("dtype_probe") for n, _ in model.named_parameters())},
        },
        layers={s.layer.name: _entry(s, recipes[s.weight_name], clip_rates.get(s.layer.site or "")) for s in stored},
        protected=protected,
        size={"bytes": summary.bytes, "float_bytes": summary.float_bytes, "bits": summary.bits},
        state=provenance.state_of(model),
        environment=environment(model),
        baseline=f"Load {origin} in {source['dtype']}. Manifest.check(model) confirms its weights by their hash.",
        **request,
    )
    provenance.attach(model, json_ready(manifest), folds)


def recipe_fields(recipe: Recipe) -> dict[str, Any]:
    return vars(recipe) | {"overrides": {pattern: dict(changes) for pattern, changes in recipe.overrides}}


def environment(model: nn.Module) -> dict[str, Any]:
    """What a result of the model, as it is now, depends on."""
    plain = uncompiled(model)
    layers, probe = summarize(plain).layers.values(), next(plain.parameters())
    is_compiled = plain is not model or plain._compiled_call_impl or "_torchdynamo_orig_callable" in dir(plain.forward)
    kernels = sorted({layer.kernel for layer in layers if layer.kernel})
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {
        "kernels": [*kernels, str(probe.dtype).removeprefix("torch."), "compiled" if is_compiled else "eager"],
        "hardware": torch.cuda.get_device_name(probe.device) if probe.is_cuda else cpu,
        "versions": {"python": platform.python_version()} | dict(filter(None, map(_version, _LIBRARIES))),
    }


def current_manifest(model: nn.Module) -> Manifest:
    """With its gate marked if that was run on other kernels, or before the model changed."""
    plain = uncompiled(model)
    if (stored := copy.deepcopy(provenance.manifest_of(plain))) is None:
        raise ValueError("This model has no manifest: it is not a result of qpass.quantize, release 0.5 or later")
    if gate := stored["gate"]:
        then, now = (_machinery(where) for where in (gate["environment"], environment(model)))
        doubts = [f"on other kernels ({then}; now {now})"] * (then != now)
        doubts += ["before the model changed"] * (
            not provenance.is_same_state(gate["state"], provenance.state_of(plain))
        )
        gate["is_current"] = not doubts
        gate["status"] = ", ".join(["passed" if gate["passed"] else "failed", *doubts])
    return Manifest(**stored)


def _machinery(where: dict[str, Any]) -> str:
    return ", ".join([*where["kernels"], where["hardware"], f"qpass {where['versions'].get('torch-qpass')}"])


@functools.cache
def _version(library: str) -> tuple[str, str] | None:
    try:
        return library, importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None


def _tensor_class(layer: StoredLayer, model: nn.Module, program: Program) -> str:
    if isinstance(layer.view, QuantizedFilters):
        return "convolution"
    if isinstance(model.get_submodule(layer.weight_name.rpartition(".")[0]), nn.Embedding):
        return "embedding"
    if any(layer.weight_name in program.names.get(head, ()) for head in program.heads):
        return "head"
    return "experts" if isinstance(layer.view, QuantizedWeight) and layer.view.experts else "linear"


def _entry(stored: StoredLayer, recipe: Recipe, clip_rate: float | None) -> dict[str, Any]:
    layer, site = stored.layer, stored.view.store.operands()
    observer = next((rewrite for rewrite in layer.rewrites if rewrite.endswith(" scale")), "fixed scale")
    is_searched = recipe.clip_search and recipe.packs_codes
    return {
        "site": layer.site,
        "format": layer.format,
        "weight_bits": recipe.weight_bits,
        "group_size": recipe.group_size,
        "symmetric": recipe.symmetric,
        "weight_scale": "searched clip" if is_searched else "minmax",
        "activation_bits": site.input_bits or None,
        "activation_scale": None if not site.rounds_input else "each token" if site.input_scale is None else observer,
        "activation_clip": None if site.input_clip is None else site.input_clip.item(),
        "clip_rate": clip_rate,
        "transforms": layer.rewrites,
        "remarks": layer.remarks,
    }
