"""The pieces of work that are timed."""

import argparse
import re
from typing import Literal, NamedTuple

PROMPT_TOKENS = 32
DECODE_STEPS = 64


class Job(NamedTuple):
    """`length` is the tokens of each sequence; for decoding, those before the first step."""

    kind: Literal["prefill", "decode", "forward"]
    batch: int
    length: int

    def __str__(self) -> str:
        return f"{self.kind}-{self.batch}x{self.length}"

    @property
    def decodes(self) -> bool:
        return self.kind == "decode"

    @property
    def has_made_up_context(self) -> bool:
        """A long cache holds copies of the prompt's keys and values, so the job has a speed but no KL."""
        return self.decodes and self.length > PROMPT_TOKENS


PREFILL = Job("prefill", 1, 512)
DECODE = Job("decode", 1, PROMPT_TOKENS)
LANGUAGE_JOBS = (PREFILL, DECODE, Job("decode", 8, PROMPT_TOKENS), Job("decode", 1, 4096))


def parse(text: str) -> Job:
    if not (match := re.fullmatch(r"(prefill|decode|forward)-([1-9]\d*)x([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not KIND-BATCHxTOKENS, such as {PREFILL} or {DECODE}")
    job = Job(match[1], int(match[2]), int(match[3]))
    if job.kind == "prefill" and job.batch > 1:
        raise argparse.ArgumentTypeError("a prefill has a batch of 1")
    if job.decodes and job.length % PROMPT_TOKENS:
        raise argparse.ArgumentTypeError(f"a decoding context is a multiple of {PROMPT_TOKENS} tokens")
    return job
