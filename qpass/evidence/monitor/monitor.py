"""Watching a model's calls, within a share of their time."""

import contextlib
import numbers
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from qpass.evidence import provenance
from qpass.evidence.findings import Finding
from qpass.evidence.monitor import clipping
from qpass.evidence.monitor.status import Clipping, Rate, Status, drifts, text_figures
from qpass.evidence.monitor.tap import Tap
from qpass.evidence.monitor.traffic import Reader, Text, is_decoding
from qpass.evidence.profile import Profile
from qpass.graph.adapter import Call
from qpass.graph.setup import uncompiled

_ROWS_OF_A_SITE = 32
_FEWEST_SAMPLES = 8
# The seconds that a job may spend ahead. So the first calls are seen, and a slow call buys no long burst of samples.
_ADVANCE = 0.02
# Decoding earns its first sample, since its prompt has given early figures already.
_FIRST_DEBT = 0.05


@dataclass
class _Account:
    """The time that each job may still spend on one kind of call."""

    text: float = _ADVANCE
    clipping: float = _ADVANCE


@dataclass
class _Seen:
    texts: deque[Text]
    outcomes: dict[str, deque[bool]]
    samples: deque[tuple[int, np.ndarray]] = field(default_factory=deque)  # Each after the number of its call.
    # Prompts and decoding steps each pay for their own, or the many steps would get every sample.
    accounts: dict[bool, _Account] = field(
        default_factory=lambda: {False: _Account(), True: _Account(clipping=-_FIRST_DEBT)}
    )
    calls: int = 0
    sampled_calls: int = 0
    model_seconds: float = 0
    own_seconds: float = 0
    fault: str | None = None


class Monitor:
    """Made by `qpass.monitor`. docs/monitor.md explains its figures."""

    def __init__(self, model: nn.Module, baselines: Mapping[str, Any], budget: float | None, window: int) -> None:
        _check_options(baselines, budget, window)
        self._model: nn.Module = uncompiled(model)
        if Tap.is_on(self._model):
            raise ValueError("This model has a monitor already. Close that one first")
        self._baselines = {name: _baseline(name, given) for name, given in baselines.items()}
        self._budget, self._window, self._lock = budget, window, threading.Lock()
        self._reader, self._sites = Reader(self._model), clipping.sites_that_clip(self._model)
        manifest = provenance.manifest_of(self._model) or {}
        calibration, layers = manifest.get("calibration"), manifest.get("layers", {}).values()
        self._profile = Profile.from_dict(calibration["profile"]) if calibration else None
        self._clip_rates = {layer["site"]: layer["clip_rate"] for layer in layers} if calibration else {}
        self.reset()
        self._taps = [Tap(module, self._observe) for module in dict.fromkeys([model, self._model])]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def close(self) -> None:
        """Leaves the model as it was. The figures can still be read."""
        taps, self._taps = self._taps, []
        for tap in taps:
            tap.remove()

    def reset(self) -> None:
        """Forgets all traffic and records."""
        with self._lock:
            self._seen = _Seen(deque(maxlen=self._window), defaultdict(lambda: deque(maxlen=self._window)))

    def record(self, name: str, happened: bool) -> None:
        """One case of a rate of the user's own. The cases where it did not happen count too."""
        if not isinstance(name, str):
            raise TypeError(f"A rate's name is a string, not {name!r}")
        outcome = _outcome(name, happened)
        with self._lock:
            self._seen.outcomes[name].append(outcome)

    def status(self) -> Status:
        with self._lock:
            seen = self._seen
            texts, samples = list(seen.texts), [sums for _, sums in seen.samples]
            outcomes = {name: list(own) for name, own in seen.outcomes.items()}
            totals = seen.calls, seen.sampled_calls, seen.own_seconds / (seen.model_seconds or 1)
        figures, alerts = text_figures(texts, self._profile)
        sites = self._clipping(samples)
        rates = {name: Rate.of(own, self._baselines.get(name)) for name, own in outcomes.items()}
        alerts += [*drifts(sites, rates), *self._faults(seen)]
        return Status(*totals, **figures, clipping=sites, rates=rates, alerts=tuple(alerts))

    def _clipping(self, samples: list[np.ndarray]) -> dict[str, Clipping]:
        totals = sum(samples, np.zeros((len(self._sites), 3))).tolist()
        sites = {
            site.name: Clipping.of(rows, total, squares, self._clip_rates.get(site.name))
            for site, (rows, total, squares) in zip(self._sites, totals, strict=True)
            if rows
        }
        return dict(sorted(sites.items(), key=lambda pair: -pair[1].rate))

    def _faults(self, seen: _Seen) -> Iterator[Finding]:
        if not all(tap.is_in_place for tap in self._taps):
            yield Finding("monitor", "it sees no more calls, since model.compile() replaced it. Compile first")
        if seen.fault is not None:
            yield Finding("monitor", f"a call could not be measured: {seen.fault}")

    def _observe(self, call: Call, run: Callable[[], Any], is_compiled: bool) -> Any:
        start, seen, inputs = perf_counter(), self._seen, self._reader.inputs(call)
        account = seen.accounts[is_decoding(inputs)]
        is_sampled = bool(self._sites) and self._may_sample(account)
        text = is_real = counter = again = sums = None
        if is_sampled or account.text > 0 or self._budget is None:
            with _noting_faults(seen):
                text, is_real = self._reader.read(inputs) or (None, None)
        read = perf_counter()
        if is_sampled:
            with _noting_faults(seen):
                if is_compiled or not clipping.can_be_watched(self._model):
                    again = clipping.rehearsal(self._model, call)
                counter = clipping.Counter(self._sites, is_real, None if self._budget is None else _ROWS_OF_A_SITE)
        watcher = counter if again is None else None
        began = perf_counter()
        try:
            with watcher or contextlib.nullcontext():
                result = run()
        finally:
            if is_sampled:
                with self._lock:
                    account.clipping += _ADVANCE
        ran = perf_counter() - began
        if counter is not None:
            with _noting_faults(seen):
                sums = _finished(counter, again)
                ran -= min(watcher.seconds(), ran) if watcher else 0
        with self._lock:
            self._keep(seen, text, sums)
            own, reading = perf_counter() - start - ran, read - start
            self._settle(seen, account, ran, *((reading, own - reading) if is_sampled else (own, 0)))
        return result

    def _may_sample(self, account: _Account) -> bool:
        """Holds the whole advance until the call ends, so that other threads do not spend it too."""
        with self._lock:
            if account.clipping <= 0 and self._budget is not None:
                return False
            account.clipping -= _ADVANCE
            return True

    def _keep(self, seen: _Seen, text: Text | None, sums: np.ndarray | None) -> None:
        seen.calls += 1
        if text is not None:
            seen.texts.append(text)
        if sums is not None:
            seen.sampled_calls += 1
            seen.samples.append((seen.calls, sums))
            fewest = min(_FEWEST_SAMPLES, self._window)
            while len(seen.samples) > fewest and seen.samples[0][0] <= seen.calls - self._window:
                seen.samples.popleft()

    def _settle(self, seen: _Seen, account: _Account, ran: float, on_text: float, on_clipping: float) -> None:
        """Text has the first claim on half of the budget, or on all of it where nothing clips."""
        seen.model_seconds += ran
        seen.own_seconds += on_text + on_clipping
        earned = ran * (self._budget or 0)
        for_text = earned / 2 if self._sites else earned
        # The cost of being called at all is no debt: on a very quick model, it would stop the monitor for good.
        text = account.text + for_text - (on_text if account.text > 0 else 0)
        account.clipping = min(account.clipping + earned - for_text + max(text - _ADVANCE, 0) - on_clipping, _ADVANCE)
        account.text = min(text, _ADVANCE)


def _finished(counter: clipping.Counter, again: Callable[[], Any] | None) -> np.ndarray:
    if again is not None:
        with counter:
            again()
    if counter.error is not None:
        raise counter.error
    return counter.sums()


@contextlib.contextmanager
def _noting_faults(seen: _Seen) -> Iterator[None]:
    """The model's call must not fail for the monitor's sake."""
    try:
        yield
    except Exception as error:
        seen.fault = f"{type(error).__name__}: {error}"


def _check_options(baselines: Any, budget: Any, window: Any) -> None:
    if not isinstance(baselines, Mapping):
        raise TypeError("baselines= maps each name to its usual rate, or to its outcomes at the time of calibration")
    if budget is not None and not (_is_number(budget) and 0 < budget <= 1):
        raise ValueError(f"budget= is a share of the model's time, above 0 and up to 1, or None, not {budget!r}")
    if type(window) is not int or window < 1:
        raise ValueError(f"window= takes a positive whole number, not {window!r}")


def _baseline(name: str, given: Any) -> float:
    if _is_number(given) and 0 <= given <= 1:
        return float(given)
    is_listed = isinstance(given, Iterable) and not isinstance(given, str)
    if is_listed and (outcomes := [_outcome(name, each) for each in given]):
        return sum(outcomes) / len(outcomes)
    raise ValueError(f"The baseline of {name!r} is a rate from 0 to 1, or some outcomes, not {given!r:.60}")


def _outcome(name: str, given: Any) -> bool:
    is_single = isinstance(given, Tensor | np.ndarray | np.generic) and not given.ndim
    if not (is_single or isinstance(given, int | float)) or given not in (0, 1):
        raise ValueError(f"An outcome of {name!r} is True or False, not {given!r:.60}")
    return bool(given)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
