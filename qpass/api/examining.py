"""The calls that show what was done to a model, and what it lost."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from qpass.evidence import evaluate as evaluating
from qpass.evidence import provenance
from qpass.evidence import sensitivity as weighing
from qpass.evidence.evaluate import Exam, Metric
from qpass.evidence.evaluation import Evaluation
from qpass.evidence.gate import Thresholds, Verdict
from qpass.evidence.manifest import Manifest, current_manifest, environment
from qpass.evidence.probes import probes_from
from qpass.evidence.sensitivity import Sensitivity
from qpass.evidence.summary import Summary, has_record, summarize
from qpass.graph.batches import samples_from
from qpass.graph.setup import uncompiled
from qpass.integrations import adapter_for
from qpass.nn import is_quantized


def summary(model: nn.Module) -> Summary:
    """Each layer's format, rewrites and kernel, or why it has none. A string, with the same facts as attributes."""
    return summarize(uncompiled(model))


def manifest(model: nn.Module) -> Manifest:
    """How the model was made, and its latest evaluation and gate."""
    return current_manifest(model)


def evaluate(
    model: nn.Module,
    reference: nn.Module | None = None,
    *,
    data: Any = None,
    tokenizer: Any = None,
    probes: Any = (),
    metrics: Mapping[str, Metric] | None = None,
    isolate: bool = False,
    layers: bool = False,
    noise: bool = False,
    allow_overlap: bool = False,
) -> Evaluation:
    """Perplexity or accuracy; with a `reference`, also KL divergence and top-1 agreement. Padding is not scored.

    Args:
        data: as `calibration` of `quantize`. A mapping of names to data, or a `Corpus`, gives figures by slice.
        probes: generated tasks: True for all, or their names, or `Probe`s.
        metrics: by name, functions from a model to a score, or to one for each case. Higher is better.
        isolate: also score the weights' rounding alone, and the activations' alone.
        layers: also report on each layer.
        noise: also score the reference in bfloat16, for a sense of scale.
        allow_overlap: accept data that the model was calibrated on.
    """
    exam = exam_for(model, data, tokenizer, probes, metrics)
    options = {"isolate": isolate, "layers": layers, "noise": noise, "allow_overlap": allow_overlap}
    result = evaluating.evaluate(model, reference, exam, **options)
    for finding in result.findings:
        if finding.is_fatal:
            warnings.warn(str(finding), stacklevel=2)
    if reference is not None and not allow_overlap and not any(finding.is_fatal for finding in result.findings):
        provenance.note(uncompiled(model), evaluation=result.to_dict())
    return result


def sensitivity(
    model: nn.Module,
    reference: nn.Module,
    *,
    data: Any,
    tokenizer: Any = None,
    exact: bool | Literal["float", "quantized"] = False,
) -> Sensitivity:
    """The KL divergence that each site of a quantized model causes, the worst first.

    Args:
        reference: the float model that it was made from.
        exact: beside the estimate, run the data once for each site: with the rest in "float", or "quantized", or both.
    """
    if exact not in (False, True, "float", "quantized"):
        raise ValueError(f"exact= is True, False, 'float' or 'quantized', not {exact!r}")
    exam = exam_for(model, data, tokenizer)
    rests = [exact] if isinstance(exact, str) else ["float", "quantized"] * exact
    return weighing.sensitivity(uncompiled(model), uncompiled(reference), exam.samples, exam.adapter, rests)


@dataclass(frozen=True)
class Gate(Thresholds):
    """The most that a model may lose beside its float self. docs/gate.md explains each field."""

    def check(
        self,
        model: nn.Module,
        reference: nn.Module,
        *,
        data: Any = None,
        tokenizer: Any = None,
        metrics: Mapping[str, Metric] | None = None,
        allow_overlap: bool = False,
    ) -> Verdict:
        """Evaluates the model, with this gate's probes, and stores the verdict in its manifest."""
        exam = exam_for(model, data, tokenizer, list(self.probes), metrics)
        return checked(self, model, reference, exam, allow_overlap=allow_overlap)


def checked(gate: Gate, model: nn.Module, reference: nn.Module, exam: Exam, **options: bool) -> Verdict:
    if is_quantized(uncompiled(reference)) or reference is model:
        raise ValueError("A gate measures against the float model, which this reference is not")
    gate.require("slices", dict.fromkeys(sample.slice for sample in exam.samples if sample.slice is not None))
    gate.require("metrics", exam.metrics)
    if not exam.samples and gate.kl is not None:
        raise ValueError("This gate limits the KL divergence: pass data=, or make it with kl=None")
    verdict = gate.judge(evaluating.evaluate(model, reference, exam, noise=gate.noise > 0, **options))
    if has_record(plain := uncompiled(model)):
        where: dict[str, Any] = {"environment": environment(model), "state": provenance.state_of(plain)}
        where["allow_overlap"] = options.get("allow_overlap", False)
        provenance.note(plain, evaluation=verdict.evaluation.to_dict(), gate=verdict.to_dict() | where)
    return verdict


def exam_for(
    model: nn.Module, data: Any, tokenizer: Any, probes: Iterable[Any] = (), metrics: Mapping[str, Metric] | None = None
) -> Exam:
    plain, chosen = uncompiled(model), probes_from(probes)
    if metrics is not None and not (isinstance(metrics, Mapping) and all(map(callable, metrics.values()))):
        raise TypeError("metrics= maps each name to a function of a model")
    if data is None and not chosen and not metrics:
        raise ValueError("There is nothing to measure: pass data=")
    adapter = adapter_for(plain)
    samples = [] if data is None else samples_from(data, "data", plain, adapter, tokenizer)
    return Exam(adapter, samples, tokenizer, chosen, metrics or {})
