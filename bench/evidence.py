"""Mixed precision, the estimate of sensitivity, and staged failures at a gate. The head stays float."""

import argparse
import collections
import dataclasses
import sysconfig
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

import qpass
from bench import models, rows
from bench.accuracy import read_windows


def timed(function: Any, *args: Any, **kwargs: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


def budget(options: argparse.Namespace, model: Any, calibration: list[Any], test: list[Any]) -> None:
    asked = {"bits": options.bits} if options.max_kl is None else {"max_kl": options.max_kl}
    q, seconds = timed(
        qpass.quantize, model, calibration=calibration, skip=[models.HEAD], weight_bits=options.weight_bits, **asked
    )
    summary = qpass.summary(q)
    print(f"{asked}: {summary.bits:.3f} bits a weight, in {seconds:.0f} s")
    print("layers:", dict(collections.Counter(layer.format for layer in summary.layers.values())))
    print("search:", qpass.manifest(q).budget)
    print(qpass.evaluate(q, reference=model, data=test))


def sensitivity(options: argparse.Namespace, model: Any, calibration: list[Any], test: list[Any]) -> None:
    data = test[: options.windows]
    q = qpass.quantize(model, options.recipe, calibration=calibration if options.calibrated else None, skip=models.HEAD)
    _, fast = timed(qpass.sensitivity, q, model, data=data)
    exact, both = timed(qpass.sensitivity, q, model, data=data, exact="float")
    print("\n".join(str(exact).splitlines()[:16]))
    print(f"{options.recipe}: the estimate has {exact.found(10)} of the worst 10 of {len(exact.sites)} sites")
    print(f"estimate {fast:.1f} s, sweep {both - fast:.0f} s: {fast / (both - fast):.3f} of its time")


def failures(options: argparse.Namespace, model: Any, calibration: list[Any], test: list[Any]) -> None:
    """The default gate, before static models whose calibration each lacks one thing."""
    tokenizer, library = AutoTokenizer.from_pretrained(options.model), Path(sysconfig.get_path("stdlib"))

    def prose(windows: list[Any]) -> list[str]:
        return tokenizer.batch_decode(torch.cat(windows))

    def chats(texts: list[str]) -> list[Any]:
        halves = [(text[:150], text[150:300]) for text in texts]
        return [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in halves]

    def corpus(tokens: int, length: int, **slices: Any) -> qpass.Corpus:
        return qpass.Corpus(slices, tokens=tokens, length=length)

    seen = {
        "prose": prose(calibration[:16]),
        "code": [library / name for name in ("textwrap.py", "shutil.py", "csv.py")],
        "chat": chats(prose(calibration[16:])),
    }
    code = tokenizer.batch_decode(torch.cat(read_windows(library / "argparse.py", options.model, 4)))
    unseen = {
        "prose": test[:4],
        "code": code,
        "chat": chats(prose(test[4:])),
    }
    cases = {
        "sound": corpus(4096, 512, **seen),
        "no code": corpus(4096, 512, prose=seen["prose"], chat=seen["chat"]),
        "no chat template": corpus(4096, 512, prose=seen["prose"], code=seen["code"]),
        "short": corpus(4096, 8, **seen),
    }
    recipe, gate = dataclasses.replace(qpass.PRESETS["w8a8-static"], rounding="nearest"), qpass.Gate()
    for name, data in cases.items():
        q = qpass.quantize(model, recipe, calibration=data, tokenizer=tokenizer, skip=[models.HEAD])
        verdict = gate.check(q, model, data=unseen, tokenizer=tokenizer)
        print(f"\n{name}:", {part: round(scores.kl, 4) for part, scores in verdict.evaluation.slices.items()})
        print(verdict, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.evidence", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="has wikitext2-valid.txt and wikitext2-test.txt")
    parser.add_argument("--model", default=models.SMOLLM)
    parser.add_argument("--layers", type=rows.positive, help="keep only this many blocks, for a quick trial")
    commands = parser.add_subparsers(required=True)
    parsers = {job: commands.add_parser(job.__name__) for job in (budget, sensitivity, failures)}
    for job, own in parsers.items():
        own.set_defaults(job=job)
    parsers[budget].add_argument("--bits", type=float, default=5.5)
    parsers[budget].add_argument("--max-kl", type=float, help="in place of --bits")
    parsers[budget].add_argument("--weight-bits", type=int, nargs="+")
    parsers[sensitivity].add_argument("--recipe", default="w4a8", choices=qpass.PRESETS)
    parsers[sensitivity].add_argument("--calibrated", action="store_true")
    parsers[sensitivity].add_argument("--windows", type=rows.positive, default=2)
    options = parser.parse_args()
    calibration = read_windows(options.data / "wikitext2-valid.txt", options.model, 32)
    test = read_windows(options.data / "wikitext2-test.txt", options.model, 16)
    options.job(options, models.pretrained(options.model, options.layers), calibration, test)


if __name__ == "__main__":
    main()
