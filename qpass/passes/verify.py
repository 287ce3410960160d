"""Refuse a model that cannot be quantized, before the long work starts."""

from collections import Counter

from torch import nn

from qpass.graph.program import Program
from qpass.nn import is_quantized


class NothingToQuantize(ValueError):
    pass


def verify_weights(program: Program) -> None:
    if is_quantized(program.model):
        raise ValueError("This model is quantized already. Start from the float model")
    for parameter, (name, *_) in program.names.items():
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} has no values yet: it is on the meta device, or its module is lazy")
        is_float = type(parameter) is nn.Parameter and parameter.is_floating_point() and parameter.element_size() > 1
        if is_float and parameter.numel() and not all(end.isfinite() for end in parameter.aminmax()):
            raise ValueError(f"{name} holds NaN or infinity")


def verify_sites(program: Program) -> None:
    if not program.sites and not program.unsigned:
        reasons = "; ".join(f"{count} x {why}" for why, count in Counter(program.left_float.values()).items())
        hint = "" if program.trace else " Weights outside torch's own layers are found only with example_inputs=."
        raise NothingToQuantize(f"This model has nothing to quantize ({reasons or 'it has no weight matrix'}).{hint}")
    if program.trace is not None and not program.originals.isdisjoint(program.trace.attributes):
        raise ValueError("A copy of this model does not run its own weights. Is a `forward` bound to the original?")
