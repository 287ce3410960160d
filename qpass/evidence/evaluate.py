"""How far a model's predictions are from a reference's."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qpass import progress
from qpass.evidence import profile, provenance
from qpass.evidence.evaluation import Evaluation
from qpass.evidence.findings import Finding
from qpass.evidence.layers import LayerObserver
from qpass.evidence.probes import Probe, run_probe
from qpass.evidence.runs import ROWS, Run, answers_to, in_eval_mode, in_other_precision
from qpass.evidence.scores import Score
from qpass.evidence.sites import Sites
from qpass.evidence.tally import Tally
from qpass.graph.adapter import Adapter
from qpass.graph.batches import Sample
from qpass.graph.setup import uncompiled

Metric = Callable[[nn.Module], Any]


@dataclasses.dataclass(frozen=True)
class Exam:
    """What the models are put through."""

    adapter: Adapter
    samples: Sequence[Sample] = ()
    tokenizer: Any = None
    probes: Sequence[Probe] = ()
    metrics: Mapping[str, Metric] = dataclasses.field(default_factory=dict)


@torch.no_grad()
def evaluate(
    model: nn.Module,
    reference: nn.Module | None,
    exam: Exam,
    *,
    isolate: bool = False,
    layers: bool = False,
    noise: bool = False,
    allow_overlap: bool = False,
) -> Evaluation:
    plain = uncompiled(model)
    plain_reference: Any = None if reference is None else uncompiled(reference)
    if reference is None and (isolate or layers or noise):
        raise ValueError("isolate=, layers= and noise= compare with the float model: pass reference=")
    # A manifest that does not fit the model says nothing of its calibration either.
    findings = provenance.findings(plain, plain_reference, exam.tokenizer) or _gaps(plain, exam, allow_overlap)
    runs = {"together": Run(model)}
    if isolate or layers:
        sites = Sites(plain, plain_reference)
        observer = LayerObserver(sites)
    if layers:
        runs["layers"] = Run.through(plain, sites, observer)
    if isolate:
        runs["weights"] = Run.through(plain, sites, lambda _, product: product.with_weights_rounded())
        runs["activations"] = Run.through(plain, sites, lambda site, p: p.with_input_rounded(sites.float_weight(site)))
    if noise:
        runs["noise"] = in_other_precision(plain_reference)
    with in_eval_mode([model, reference]):
        tallies = _tallies(runs, None if reference is None else Run(reference), plain, exam)
        tasks = _Tasks(exam, plain, reference)
        result = _evaluation(tallies["together"], tasks, runs["together"])
        own_noise = _evaluation(tallies["noise"], tasks, runs["noise"]) if noise else None
    parts = ("weights", "activations", "together") if isolate and exam.samples else ()
    return dataclasses.replace(
        result,
        isolation={name: tallies[name].overall() for name in parts},
        layers=observer.reports() if layers else {},
        noise=own_noise,
        findings=tuple(findings),
    )


def _gaps(model: nn.Module, exam: Exam, allow_overlap: bool) -> list[Finding]:
    manifest = provenance.manifest_of(model) or {}
    if not (calibration := manifest.get("calibration")):
        return []
    known, samples = profile.Profile.from_dict(calibration["profile"]), list(exam.samples)
    message = "the probe {} has {:,} tokens, and calibration's longest sequence had {:,}"
    too_long = [
        Finding("calibration length", message.format(probe.name, probe.length, known.longest))
        for probe in exam.probes
        if known.longest and probe.length and probe.length > profile.MUCH_LONGER * known.longest
    ]
    if samples and not allow_overlap:
        profile.check_no_overlap(known, samples, "data")
    is_static = any(layer["format"].endswith("-static") for layer in manifest["layers"].values())
    return [gap._replace(may_clip=is_static) for gap in (*profile.gaps(known, samples, exam.tokenizer), *too_long)]


def _tallies(runs: dict[str, Run], reference: Run | None, model: nn.Module, exam: Exam) -> dict[str, Tally]:
    """One pass over the data serves every run."""
    tallies, sequences = {name: Tally() for name in runs}, 0
    for sample in progress.track("Evaluating", exam.samples):
        every = [*runs.values(), *filter(None, [reference])]
        shapes, streams = zip(*(run.predictions(sample.call, exam.adapter) for run in every), strict=True)
        if shapes[0] != shapes[-1]:
            raise ValueError(f"The model gives {tuple(shapes[0])}, its reference {tuple(shapes[-1])}")
        answers = answers_to(sample, shapes[0], model, exam.adapter, sequences)
        if reference is None and answers.targets is None:
            raise ValueError("This model predicts no next token, and the data has no labels: pass reference=")
        for index, outputs in enumerate(zip(*streams, strict=True)):
            own, device = answers(slice(index * ROWS, (index + 1) * ROWS)), outputs[0].logs.device
            theirs = None if reference is None else outputs[-1].to(device)
            for tally, ours in zip(tallies.values(), outputs, strict=False):
                tally.add(ours.to(device), theirs, own, sample.slice)
        sequences += shapes[0][0]
    if exam.samples and not tallies["together"]:
        raise ValueError("data= has no position with a next token to predict")
    return tallies


class _Tasks:
    """Probes and metrics. The reference does each of them once."""

    def __init__(self, exam: Exam, model: nn.Module, reference: nn.Module | None) -> None:
        context = exam.adapter.context_length(model) if exam.probes else None
        self.probes = {probe.name: functools.partial(_probe, probe, exam.tokenizer, context) for probe in exam.probes}
        self.metrics = exam.metrics
        self._of_reference = functools.cache(
            lambda name, task: None if reference is None else _trials(name, task, Run(reference))
        )

    def scores(self, tasks: Mapping[str, Metric], run: Run) -> dict[str, Score]:
        scores = {}
        for name, task in progress.track("Probing", tasks.items()):
            ours, theirs = _trials(name, task, run), self._of_reference(name, task)
            if theirs is not None and len(ours) != len(theirs):
                raise ValueError(f"The metric {name!r} gave {len(ours)} scores, but {len(theirs)} for the reference")
            scores[name] = Score.of(ours, theirs)
        return scores


def _probe(probe: Probe, tokenizer: Any, context_length: int | None, model: nn.Module) -> list[float]:
    return run_probe(probe, model, tokenizer, context_length)


def _trials(name: str, task: Metric, run: Run) -> Tensor:
    with run.context():
        result = task(run.model)
    try:
        trials = torch.as_tensor(result, dtype=torch.float64, device="cpu").flatten()
    except (TypeError, ValueError, RuntimeError):
        trials = torch.empty(0)
    if not len(trials):
        raise TypeError(f"The metric {name!r} must give a number, or one for each of its cases, not {result!r:.60}")
    return trials


def _evaluation(tally: Tally, tasks: _Tasks, run: Run) -> Evaluation:
    figures: dict[str, Any] = {}
    if tally:
        figures = vars(tally.overall()) | {"slices": tally.by_slice(), "by_position": tally.by_position()}
    return Evaluation(**figures, probes=tasks.scores(tasks.probes, run), metrics=tasks.scores(tasks.metrics, run))
