"""Models of the transformers library, known by their common interface and never by their class."""

import functools
import inspect
import os
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from huggingface_hub import constants
from torch import Tensor, nn
from transformers.utils.hub import extract_commit_hash

from qpass.graph.adapter import Adapter, Call, Path, device_of
from qpass.graph.decoder import Decoder
from qpass.integrations.calls import accepted, cache_argument, random_tokens
from qpass.integrations.decoder import TransformersDecoder
from qpass.integrations.logits import can_stream, streamed_logits
from qpass.integrations.sampling import ROWS, sample_text

_EXAMPLE_SHAPE = (2, 7)
_STAND_IN_LENGTH = 128
_USUAL_IMAGE_SIDE = 224
_IGNORED_LABEL = -100


class TransformersAdapter(Adapter):
    trusted_packages = (*Adapter.trusted_packages, "transformers", "abc", "typing")

    def example(self, model: Any) -> Call | None:
        config, generator = model.config, torch.Generator().manual_seed(0)
        match model.main_input_name:
            case "input_ids":
                main = random_tokens(model, _EXAMPLE_SHAPE)
            case "pixel_values":
                size = getattr(config, "image_size", _USUAL_IMAGE_SIDE)  # A convolutional model takes any.
                sides = (size, size) if isinstance(size, int) else size
                main = torch.randn(1, config.num_channels, *sides, generator=generator).to(model.dtype)
            case "input_features":
                frames = 2 * config.max_source_positions
                main = torch.randn(1, config.num_mel_bins, frames, generator=generator).to(model.dtype)
            case "input_values":
                main = torch.randn(1, 4000, generator=generator).to(model.dtype)
            case _:
                return None
        return self.prepare(model, Call((), {model.main_input_name: main}))

    def for_analysis(self, model: Any, call: Call) -> Call:
        return Call(call.args, call.kwargs | accepted(model, output_hidden_states=True))

    def knows_paths(self, model: Any) -> bool:
        return all(self._is_trusted(type(module)) for module in model.modules())

    def stand_in_data(self, model: Any, tokens: int) -> list[Call]:
        if model.main_input_name != "input_ids":
            return list(filter(None, [self.example(model)]))
        length = min(_STAND_IN_LENGTH, self.context_length(model) or _STAND_IN_LENGTH)
        rows = random_tokens(model, (tokens // _STAND_IN_LENGTH, length))
        return [self.prepare(model, Call((row[None],), {})) for row in rows]

    def count_tokens(self, model: Any, data: list[Call]) -> int | None:
        if model.main_input_name != "input_ids":
            return None
        return sum(call.kwargs["input_ids"].numel() for call in data if call.kwargs.get("input_ids") is not None)

    def own_samples(self, model: Any, tokenizer: Any) -> list[Call]:
        if not _is_decoder(model):
            return super().own_samples(model, tokenizer)
        rows = sample_text(model, tokenizer, random_tokens(model, (ROWS, 1)), self.context_length(model))
        return [self.prepare(model, Call((row[None],), {})) for row in rows]

    def heads(self, model: Any) -> list[nn.Parameter]:
        body = {*model.base_model.modules()} if model.base_model is not model else {*model.modules()}
        outside = [module for module in model.modules() if isinstance(module, nn.Linear) and module not in body]
        layers: list[Any] = [model.get_output_embeddings(), *outside[-1:]]
        return [*super().heads(model), *(layer.weight for layer in layers if hasattr(layer, "weight"))]

    def prepare(self, model: Any, call: Call) -> Call:
        inputs = dict(zip(inspect.signature(type(model).forward).parameters, (model, *call.args), strict=False))
        inputs.pop("self")
        for name, value in {**inputs, **call.kwargs}.items():
            # As a tokenizer or a data set gives them: lists, perhaps of one sample.
            if name.endswith(("_ids", "attention_mask", "labels")) and isinstance(value, list | Tensor):
                value = torch.atleast_2d(torch.as_tensor(value))
            inputs[name] = value
        labels = inputs.pop("labels", None)
        if model.config.is_encoder_decoder and inputs.keys().isdisjoint(("decoder_input_ids", "decoder_inputs_embeds")):
            inputs |= _decoder_inputs(model, inputs, labels)
        return Call((), inputs | accepted(model, use_cache=False))

    def for_export(self, model: Any, example: Call) -> Call:
        inputs = {name: value for name, value in example.kwargs.items() if name != "output_hidden_states"}
        if "input_ids" in inputs and inputs.get("attention_mask") is None:
            inputs |= accepted(model, attention_mask=torch.ones_like(inputs["input_ids"]))
        return Call((), inputs | accepted(model, return_dict=True))

    def decoder(self, model: Any, example: Call | None) -> Decoder | None:
        given = {name for name, value in (example.kwargs if example else {}).items() if value is not None}
        is_plain = given <= {"input_ids", "attention_mask", "use_cache", "return_dict"}
        return TransformersDecoder(model) if _is_decoder(model) and is_plain else None

    def context_length(self, model: Any) -> int | None:
        length = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        # Some models number their positions from 2.
        return length - 2 if length and length > 2 else None

    def paths(self, model: Any, example: Call) -> list[Path]:
        ways = (_plain, _padded, _from_embeddings, _decoding)
        return [functools.partial(_results, way, self.prepare(model, example)) for way in ways]

    def next_tokens(self, model: Any, call: Call, logits: Tensor) -> Tensor | None:
        tokens = call.kwargs.get("decoder_input_ids" if model.config.is_encoder_decoder else "input_ids")
        return tokens[:, 1:] if tokens is not None and model.can_generate() else None

    def logits(self, model: Any, call: Call, rows: int) -> tuple[torch.Size, Iterable[Tensor]]:
        is_plain = hasattr(model, "can_generate") and _is_decoder(model) and not self.is_watched(model)
        streamed = streamed_logits(model, call, rows) if is_plain and can_stream(model, call) else None
        return streamed or super().logits(model, call, rows)

    def class_numbers(self, model: Any) -> dict[str, int]:
        return {name: number for number, name in (model.config.id2label or {}).items()}

    def source(self, model: Any) -> dict[str, str | None]:
        revision = getattr(model.config, "_commit_hash", None) or _cached_revision(model.name_or_path)
        return {"name": model.name_or_path or None, "revision": revision}

    def finish(self, model: Any) -> None:
        model.save_pretrained = _refuse_to_save
        model.tie_weights = _leave_tied


def _is_decoder(model: Any) -> bool:
    return model.can_generate() and not model.config.is_encoder_decoder and model.main_input_name == "input_ids"


def _cached_revision(name: str) -> str | None:
    """Later releases of transformers forget the commit. The hub's cache tells, if it holds just one."""
    if not name or os.path.isdir(name):
        return extract_commit_hash(f"{name}/", None)
    snapshots = os.path.join(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]), "snapshots")
    commits = os.listdir(snapshots) if os.path.isdir(snapshots) else []
    return commits[0] if len(commits) == 1 else None


def _leave_tied(*args: Any, **kwargs: Any) -> None:
    """Tied layers are views of one store already."""


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "from_pretrained would load a quantized model's folder as random float layers. Save its state_dict() instead"
    )


def _decoder_inputs(model: Any, inputs: dict[str, Any], labels: Tensor | None) -> dict[str, Tensor]:
    """The labels, shifted right; without any, the encoder's own text."""
    mask: Tensor | None
    if labels is not None:
        mask = labels != _IGNORED_LABEL
    elif "input_ids" in inputs:
        labels, mask = inputs["input_ids"], inputs.get("attention_mask")
    else:
        labels, mask = random_tokens(model, (len(inputs[model.main_input_name]), _EXAMPLE_SHAPE[1])), None
    assert labels is not None
    mask = torch.ones_like(labels) if mask is None else mask
    start = torch.full_like(labels[:, :1], getattr(model.config, "decoder_start_token_id", None) or 0)
    return {
        "decoder_input_ids": torch.cat([start, labels.clamp(min=0)], 1),
        "decoder_attention_mask": torch.cat([torch.ones_like(start), mask.to(start)], 1),
    }


def _results(way: Any, example: Call, model: Any) -> list[Tensor]:
    """The output's own tensors: not the cache, nor the hidden states of inner layers."""
    output = way(model, example.copy_to(device_of(model)).kwargs)
    return [value for value in (output.values() if isinstance(output, dict) else output) if isinstance(value, Tensor)]


def _plain(model: Any, inputs: dict[str, Any]) -> Any:
    return model(**inputs)


def _padded(model: Any, inputs: dict[str, Any]) -> Any:
    mask = torch.ones_like(inputs["input_ids"])
    mask[0, -1] = 0
    return model(**inputs | {"attention_mask": mask})


def _from_embeddings(model: Any, inputs: dict[str, Any]) -> Any:
    return model(inputs_embeds=model.get_input_embeddings()(inputs.pop("input_ids")), **inputs)


def _decoding(model: Any, inputs: dict[str, Any]) -> Any:
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    tokens = inputs.pop(name)
    inputs = {key: value for key, value in inputs.items() if not key.endswith("attention_mask")} | {"use_cache": True}
    cache = cache_argument(model)
    first = model(**inputs, **{name: tokens[:, :-1]})
    return model(**inputs, **{name: tokens[:, -1:], cache: first[cache]})
