"""The call that watches a model in production."""

from collections.abc import Iterable, Mapping

from torch import nn

from qpass.evidence.monitor import Monitor


def monitor(
    model: nn.Module,
    *,
    baselines: Mapping[str, float | Iterable[bool]] | None = None,
    budget: float | None = 0.01,
    window: int = 1000,
) -> Monitor:
    """Compare a quantized model's clipping, context lengths and tokens with calibration's, until `close()`.

    Args:
        baselines: for each name that is given to `record`, its usual rate, or its outcomes at the time of calibration.
        budget: the share of the model's time that the monitor may take. None measures every row of every call.
        window: how many of the latest calls, and of each name's records, the figures are of.
    """
    return Monitor(model, {} if baselines is None else baselines, budget, window)
