"""Move smoothing scales out of a site's kernel, into the norm or projection before it. Keeps the float function."""

from torch import Tensor

from qpass.graph.channels import Fold
from qpass.graph.program import Program, Site, layer_name
from qpass.numerics.basis import Change
from qpass.passes import folding


def fold_scales(program: Program) -> None:
    sites = [site for site in program.sites if site.smoothing is not None]
    if sites and not program.recipe.fold_scales:
        program.notes.append("Smoothing scales are applied inside the kernels; Recipe(fold_scales=True) folds them.")
        return
    for site, (fold, scales) in folding.fold_each(program, sites, _fold, "scales stay in the kernel").items():
        shift, multiplier, _ = site.transform
        shift = None if shift is None else shift / scales
        # Channels with one source keep the difference between their scales, but not where it would cost a node.
        taken = scales if program.recipe.rotation in ("online", None) else site.smoothing
        assert taken is not None
        site.transform = site.transform._replace(shift=shift, multiplier=multiplier * taken)
        program.record(site.parameters, f"folded into {layer_name(program.names[fold.absorbers[0].parameter][0])}")


def _fold(site: Site, fold: Fold) -> tuple[Fold, Tensor]:
    """Returns what each input channel is now divided by. Channels with one source share the mean of their scales."""
    assert site.smoothing is not None
    logs = site.smoothing.log().cpu()
    shared = logs.new_zeros(fold.channels).scatter_reduce(0, fold.labels, logs, "mean", include_self=False).exp()
    scales = shared[fold.labels]
    edits = {absorber.parameter: [Change(1 / shared, absorber.axis, absorber.offset)] for absorber in fold.absorbers}
    edits |= {weight.parameter: [Change(scales, weight.input_axis)] for weight in site.weights}
    folding.apply_checked(edits, fold.nodes)
    return fold, scales.to(site.smoothing)
