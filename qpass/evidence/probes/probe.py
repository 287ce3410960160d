"""Which probes to run, as data and as names."""

import math
import re
import typing
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Kind = Literal["retrieval", "copying", "arithmetic", "json"]
KINDS: tuple[Kind, ...] = typing.get_args(Kind)
USUAL_LENGTHS = {"retrieval": 512, "copying": 256}

_USUAL_TRIALS = 16
_USUAL_TEMPERATURE = 0.7
_NAME = re.compile(
    rf"(?P<kind>{'|'.join(KINDS)})(-(?P<length>\d+))?"
    r"(-(?P<sampled>sampled)(?P<temperature>\d+(\.\d+)?(e[-+]\d+)?)?)?"
    r"(-trials(?P<trials>\d+))?(-seed(?P<seed>\d+))?"
)


@dataclass(frozen=True)
class Probe:
    """docs/probes.md describes each kind."""

    kind: Kind
    trials: int = _USUAL_TRIALS
    length: int | None = None  # The tokens of prompt and answer together, for retrieval and copying.
    temperature: float = 0  # 0 is greedy.
    seed: int = 0

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"Probe.kind must be one of {KINDS}, not {self.kind!r}")
        counts = [("trials", self.trials, 1), ("seed", self.seed, 0)]
        for name, value, least in counts + [("length", self.length, 1)] * (self.length is not None):
            if type(value) is not int or value < least:
                raise ValueError(f"Probe.{name} must be a whole number of at least {least}, not {value!r}")
        if self.length is not None and self.kind not in USUAL_LENGTHS:
            raise ValueError(f"Probe.length is for {' and '.join(USUAL_LENGTHS)}, not for {self.kind}")
        if type(self.temperature) not in (int, float) or not 0 <= self.temperature < math.inf:
            raise ValueError(f"Probe.temperature must be a number of at least 0, not {self.temperature!r}")

    @property
    def name(self) -> str:
        """The kind, and each setting that is not the default. `probes_from` reads it back."""
        heat = "" if self.temperature == _USUAL_TEMPERATURE else float(self.temperature)
        parts = {
            self.kind: True,
            str(self.length): self.length is not None,
            f"sampled{heat}": self.temperature > 0,
            f"trials{self.trials}": self.trials != _USUAL_TRIALS,
            f"seed{self.seed}": self.seed != 0,
        }
        return "-".join(part for part, is_shown in parts.items() if is_shown)


def probes_from(spec: bool | str | Probe | Iterable[bool | str | Probe] | None) -> list[Probe]:
    """Each probe once. True stands for every kind, greedy and sampled."""
    if spec is True:
        return [Probe(kind, temperature=temperature) for kind in KINDS for temperature in (0, _USUAL_TEMPERATURE)]
    if spec is False or spec is None:
        return []
    if isinstance(spec, Probe):
        return [spec]
    if isinstance(spec, str):
        return [_named(spec)]
    if not isinstance(spec, Iterable):
        raise TypeError(f"probes takes True, names such as 'retrieval' or qpass.Probe objects, not {spec!r}")
    return list(dict.fromkeys(probe for item in spec for probe in probes_from(item)))


def _named(name: str) -> Probe:
    if not (found := _NAME.fullmatch(name)):
        raise ValueError(
            f"Unknown probe {name!r}. The kinds are {', '.join(KINDS)}; "
            "settings follow in this order: 'retrieval-4000-sampled-trials32-seed1'"
        )
    counts = {field: int(found[field]) for field in ("length", "trials", "seed") if found[field]}
    temperature = float(found["temperature"] or _USUAL_TEMPERATURE) if found["sampled"] else 0
    return Probe(typing.cast(Kind, found["kind"]), temperature=temperature, **counts)
