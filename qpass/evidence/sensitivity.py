"""Which sites do the damage: measured one at a time, or estimated for all of them from one backward pass."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from qpass import progress
from qpass.evidence.intercept import Product, intercepted
from qpass.evidence.runs import Run, answers_to, in_eval_mode
from qpass.evidence.sites import Sites, StoredSite
from qpass.evidence.tally import UNSCORED
from qpass.evidence.text import table, with_interval
from qpass.graph.adapter import Adapter
from qpass.graph.batches import Sample
from qpass.numerics import divergence

Rounding = Callable[[StoredSite, Product], Tensor]
Dials = list[tuple[int, StoredSite, Tensor]]  # Each with the number of its rounding.

_DRAWS = 4
# In standard errors: what the terms between tokens must reach to count at all.
_SIGNIFICANT = 4


@dataclass(frozen=True)
class SiteSensitivity:
    """Each figure is a KL divergence from the float model."""

    name: str
    layers: tuple[str, ...]
    format: str
    weights: int
    estimate: float  # Of `alone`.
    alone: float | None = None  # With this site quantized and the rest in float.
    restored: float | None = None  # What is won back with this site in float and the rest quantized.

    @property
    def kl(self) -> float:
        """The best that is known of its damage."""
        return next(value for value in (self.alone, self.restored, self.estimate) if value is not None)


@dataclass(frozen=True)
class Sensitivity:
    sites: dict[str, SiteSensitivity]  # The worst first.

    def worst(self, count: int = 10, by: str = "kl") -> list[str]:
        return sorted(self.sites, key=lambda name: -getattr(self.sites[name], by))[:count]

    def found(self, count: int = 10) -> int:
        """How many of the worst sites the estimate has among its own."""
        return len({*self.worst(count)} & {*self.worst(count, by="estimate")})

    def __str__(self) -> str:
        sites = self.sites.values()
        names = [name for name in ("estimate", "alone", "restored") if any(getattr(s, name) is not None for s in sites)]
        rows = [(s.name, s.format, *(with_interval(getattr(s, name), None) for name in names)) for s in sites]
        return table([("site", "format", *names), *rows])


def sensitivity(
    model: nn.Module, reference: nn.Module, samples: Sequence[Sample], adapter: Adapter, rests: Sequence[str]
) -> Sensitivity:
    """`rests` are the exact sweeps to make: with the rest in "float", or "quantized"."""
    sites = Sites(model, reference)
    (estimates,) = estimate(model, sites, samples, adapter, [lambda _, product: product.run()])
    exact = {rest: sweep(model, sites, samples, adapter, rest == "float") for rest in rests}
    results = [
        SiteSensitivity(
            site.name,
            tuple(layer.layer.name for layer in site.layers),
            site.layers[0].layer.format,
            site.weight_count,
            estimates[site],
            *(exact[rest][site] if rest in exact else None for rest in ("float", "quantized")),
        )
        for site in sites
    ]
    return Sensitivity({result.name: result for result in sorted(results, key=lambda result: -result.kl)})


@torch.no_grad()
def sweep(
    model: nn.Module, sites: Sites, samples: Sequence[Sample], adapter: Adapter, rest_in_float: bool
) -> dict[StoredSite, float]:
    def run(chosen: StoredSite | None, others_in_float: bool) -> Run:
        def handle(site: StoredSite, product: Product) -> Tensor:
            return product.run() if (site is chosen) == others_in_float else product.in_float(sites.float_weight(site))

        return Run.through(model, sites, handle)

    cases: list[StoredSite | None] = [*sites, *[None] * (not rest_in_float)]
    totals: dict[StoredSite | None, float] = defaultdict(float)
    count = 0
    with in_eval_mode([model]), progress.bar("Sweeping", len(samples) * len(cases)) as advance:
        for sample in samples:
            shape, parts = run(None, True).predictions(sample.call, adapter)
            exact, is_scored = [part.logs for part in parts], _scored(sample, shape, model, adapter)
            count += int(is_scored.sum())
            for site in cases:
                _, parts = run(site, rest_in_float).predictions(sample.call, adapter)
                kl = torch.cat([divergence.kl(part.logs, logs) for part, logs in zip(parts, exact, strict=True)])
                totals[site] += kl.cpu()[is_scored].double().sum().item()
                advance(1)
    return {site: (totals[site] if rest_in_float else totals[None] - totals[site]) / max(count, 1) for site in sites}


def estimate(
    model: nn.Module, sites: Sites, samples: Sequence[Sample], adapter: Adapter, roundings: Sequence[Rounding]
) -> list[dict[StoredSite, float]]:
    """For each rounding, the second-order term of each site's KL: half its error's squared product with a gradient."""
    totals, count = [{site: _Effects() for site in sites} for _ in roundings], 0
    generator = torch.Generator().manual_seed(0)
    with in_eval_mode([model]), torch.inference_mode(False), torch.enable_grad():
        for sample in progress.track("Estimating", samples):
            dials: Dials = []
            with intercepted(sites.handler(functools.partial(_with_dials, sites, roundings, dials))):
                logits = adapter.whole_logits(model, sample.call)
            if not logits.requires_grad or not dials:
                raise ValueError("This model's output has no gradient, which the estimate of sensitivity needs")
            is_scored = _scored(sample, logits.shape, model, adapter).to(logits.device).view(*logits.shape[:-1], 1)
            count += int(is_scored.sum())
            for _ in range(_DRAWS):
                noise = divergence.curvature_noise(logits.detach(), generator).mul_(is_scored)
                felt = torch.autograd.grad(logits, [dial for *_, dial in dials], noise, True, materialize_grads=True)
                for (number, site, _), effect in _joined(dials, felt).items():
                    totals[number][site].add(effect, logits.shape[:-1])
    return [{site: total.squared() / (2 * _DRAWS * max(count, 1)) for site, total in own.items()} for own in totals]


class _Effects:
    """The squared sum of a sequence's effects, as each token's own square and the terms between tokens.

    The first are known well after a few draws. The second are mostly noise, so they count only where they stand out.
    """

    def __init__(self) -> None:
        self._own = self._between = self._variance = 0.0

    def add(self, effect: Tensor, predictions: torch.Size) -> None:
        is_by_sequence = len(effect) == predictions[0] or effect.numel() == predictions.numel()
        effect = effect.double().reshape(predictions[0], -1) if is_by_sequence else effect.double().reshape(-1, 1)
        own = effect.square().sum(1)
        self._own += own.sum().item()
        self._between += (effect.sum(1).square() - own).sum().item()
        self._variance += 2 * (own.square().sum() - effect.pow(4).sum()).item()

    def squared(self) -> float:
        doubt = _SIGNIFICANT**2 * max(self._variance, 0)
        return self._own + (self._between - doubt / self._between if self._between**2 > doubt else 0)


def _with_dials(
    sites: Sites, roundings: Sequence[Rounding], dials: Dials, site: StoredSite, product: Product
) -> Tensor:
    """The float product, plus each rounding's error times a dial at zero, whose gradient is what that error does."""
    result = exact = product.in_float(sites.float_weight(site))
    # A dial for each token, or for each image.
    shape = [*exact.shape[:-1], 1] if product.channel_axis == -1 else [len(exact), *[1] * (exact.ndim - 1)]
    for number, rounding in enumerate(roundings):
        with torch.no_grad():
            error = rounding(site, product) - exact
        dials.append((number, site, dial := exact.new_zeros(shape, requires_grad=True)))
        result = result.addcmul(dial, error)
    return result


def _joined(dials: Dials, felt: Sequence[Tensor]) -> dict[tuple[int, StoredSite, torch.Size], Tensor]:
    """The layers of a site err together, since they read one rounded input."""
    effects: dict[tuple[int, StoredSite, torch.Size], Tensor] = {}
    for (number, site, _), effect in zip(dials, felt, strict=True):
        key = number, site, effect.shape
        effects[key] = effects.get(key, 0) + effect.float()
    return effects


def _scored(sample: Sample, shape: torch.Size, model: nn.Module, adapter: Adapter) -> Tensor:
    answers = answers_to(sample._replace(labels=None), shape, model, adapter)
    return torch.ones_like(answers.position).bool() if answers.targets is None else answers.targets != UNSCORED
