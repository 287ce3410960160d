"""The models whose speed is measured, and what they are given to read."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer

from bench import models
from bench.jobs import DECODE_STEPS, LANGUAGE_JOBS, Job

TEXT_FILE = "wikitext2-test.txt"


@dataclass(frozen=True)
class Shape:
    title: str
    load: Callable[[int | None], nn.Module]
    weights: float
    jobs: tuple[Job, ...]
    # Passes take turns among this many inputs. The float32 model must read each of them too.
    samples: int = 8
    tokenizer: str | None = None
    is_pretrained: bool = True
    image_side: int | None = None

    @property
    def generates(self) -> bool:
        return any(job.decodes for job in self.jobs)


SHAPES = {
    "135m": Shape(
        "SmolLM2-135M", partial(models.pretrained, models.SMOLLM), 135e6, LANGUAGE_JOBS, tokenizer=models.SMOLLM
    ),
    "1b": Shape("Llama-3.2-1B's shape", models.random_llama_1b, 1236e6, LANGUAGE_JOBS, samples=2, is_pretrained=False),
    "distilbert": Shape(
        "DistilBERT, SST-2",
        partial(models.pretrained, models.DISTILBERT, task="SequenceClassification"),
        67e6,
        (Job("forward", 8, 128),),
        tokenizer=models.DISTILBERT,
    ),
    "vit": Shape(
        "ViT-B/16, 197 tokens an image",
        partial(models.pretrained, models.VIT, task="ImageClassification"),
        87e6,
        (Job("forward", 2, 197),),
        image_side=224,
    ),
}


@dataclass(frozen=True)
class Subject:
    """A shape as one run has it. `artefacts` is the folder for what is built from it."""

    name: str
    layers: int | None
    data: Path | None
    artefacts: Path

    @property
    def shape(self) -> Shape:
        return SHAPES[self.name]

    @property
    def source(self) -> str:
        if self.shape.image_side:
            return "random pixels"
        return "WikiText-2" if self.data and self.shape.tokenizer else "random tokens"

    def load(self) -> nn.Module:
        return self.shape.load(self.layers)

    def path(self, file_name: str) -> Path:
        return self.artefacts / (self.name + f"-{self.layers}-layers" * bool(self.layers)) / file_name

    def inputs(self, job: Job) -> Tensor:
        """For a pass, a stack of batches. For decoding, one batch: the context, then the tokens to force."""
        if not job.decodes:
            return self._draw(self.shape.samples, job.batch, job.length)
        (tokens,) = self._draw(1, job.batch, job.length + DECODE_STEPS + 1)
        # The sequences share a prompt but for its end, so that a slow row has only one to read.
        tokens[:, : job.length - 2] = tokens[0, : job.length - 2].clone()
        return tokens

    def calibration(self) -> list[Tensor]:
        """For a static recipe, from the validation text where there is one."""
        return list(self._draw(4, 1, 128, "wikitext2-valid.txt", seed=1))

    def _draw(self, samples: int, batch: int, length: int, file_name: str = TEXT_FILE, seed: int = 0) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        if side := self.shape.image_side:
            return torch.rand(samples, batch, 3, side, side, generator=generator) * 2 - 1
        if self.source == "random tokens":
            return torch.randint(100, 30_000, (samples, batch, length), generator=generator)
        tokens, count = _tokens(self.data / file_name, self.shape.tokenizer), samples * batch * length
        if len(tokens) < count:
            raise ValueError(f"{self.data / file_name} has {len(tokens)} tokens, and {count} are needed")
        return tokens[:count].view(samples, batch, length).clone()


@functools.cache
def _tokens(path: Path, tokenizer: str) -> Tensor:
    text = path.read_text(encoding="utf-8-sig")
    encoded = AutoTokenizer.from_pretrained(tokenizer)(text, add_special_tokens=False, verbose=False)
    return torch.tensor(encoded["input_ids"])
