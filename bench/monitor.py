"""What `qpass.monitor` adds to the time of SmolLM2-135M at w8a8-static.

python -m bench.monitor [--seconds 180] [--layers 2]

Watched and unwatched jobs take turns. Their times are summed, as a median would drop the few calls that are sampled.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

import qpass
from bench import models
from qpass.evidence.text import table
from qpass.integrations.calls import random_tokens

PROMPT, SHORT_PROMPT, NEW_TOKENS = 256, 16, 64
WARM_UP = 3

Job = Callable[[], object]


def jobs(model: nn.Module) -> dict[str, Job]:
    prompt = random_tokens(model, (1, PROMPT))
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return {
        "prefill": functools.partial(model, prompt, use_cache=False, logits_to_keep=1),
        "decode": functools.partial(
            model.generate, prompt[:, :SHORT_PROMPT], do_sample=False, cache_implementation="static", **lengths
        ),
    }


def timed(job: Job) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def measure(model: nn.Module, job: Job, seconds: float) -> list[str]:
    for _ in range(WARM_UP):
        job()
    pairs, end = [], time.perf_counter() + seconds
    with qpass.monitor(model) as watch:
        # One monitor lasts through all turns, as in a service. An unwatched turn takes it off the model meanwhile.
        tap = model._compiled_call_impl
        while len(pairs) < 2 or time.perf_counter() < end:
            times = {}
            for is_watched in (True, False) if len(pairs) % 2 else (False, True):
                model._compiled_call_impl = tap if is_watched else None
                times[is_watched] = timed(job)
            pairs.append((times[False], times[True]))
        model._compiled_call_impl = tap
        status = watch.status()
    if faults := [alert for alert in status.alerts if alert.cause == "monitor"]:
        raise RuntimeError(str(faults[0]))
    usual = statistics.mean(plain for plain, _ in pairs)
    added = [(watched - plain) / usual for plain, watched in pairs]
    overhead = f"{statistics.mean(added):.1%} ± {statistics.stdev(added) / len(added) ** 0.5:.1%}"
    return [f"{1e3 * usual:.0f}", overhead, f"{status.overhead:.1%}", f"{status.sampled_calls} of {status.calls}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=180, help="for each of the four rows")
    parser.add_argument("--layers", type=int, help="cut the model short, for a quick trial")
    options = parser.parse_args()
    model = models.pretrained(models.SMOLLM, options.layers)
    calibration = random_tokens(model, (4, PROMPT)).split(1)
    recipe = qpass.Recipe(activations="static", rounding="nearest")  # The rounding has no bearing on speed.
    q = qpass.quantize(model, recipe, calibration=calibration, inplace=True)
    rows = [["", "job", "ms a job", "overhead ± standard error", "by its own clock", "calls sampled"]]
    with torch.no_grad():
        for mode in ("eager", "compiled"):
            if mode == "compiled":
                q.forward = torch.compile(q.forward, backend="qpass")
            rows += [[mode, name, *measure(q, job, options.seconds)] for name, job in jobs(q).items()]
    print(f"{torch.get_num_threads()} threads, torch {torch.__version__}\n{table(rows)}")


if __name__ == "__main__":
    main()
