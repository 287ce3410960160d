"""From what a user passes as data to forward calls, with no padding left in them."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qpass.corpus.corpus import Corpus, slice_name
from qpass.corpus.pieces import Piece
from qpass.corpus.records import Batch
from qpass.corpus.sources import names_file
from qpass.graph.adapter import Adapter, Call, tensors_in

_MASK, _DECODER_MASK = "attention_mask", "decoder_attention_mask"
_LABELS = ("labels", "label")
# Optional arguments that are never one integer for each row, though a loader's labels would land on them.
_NEVER_LABELS = ("mask", "masks", "masked_pos", "token_type_ids", "position_ids", "patch_coord")

Labels = Tensor | list[str]


class Sample(NamedTuple):
    call: Call
    slice: str | None = None
    labels: Labels | None = None  # For a classifier: each row's class, by number or by name.


def samples_from(data: Any, argument: str, model: nn.Module, adapter: Adapter, tokenizer: Any = None) -> list[Sample]:
    """Padded batches become their rows, so that nothing downstream has to know about masks."""
    if isinstance(data, str) and not names_file(data):
        raise TypeError(
            f"{argument}= takes a file, or an iterable of batches or texts, not one string; "
            f"and there is no such file as {data[:200]!r}"
        )
    if _is_sliced(data, model):
        return [
            sample._replace(slice=slice_name(str(name), sample.slice))
            for name, part in data.items()
            for sample in samples_from(part, f"{argument}[{name!r}]", model, adapter, tokenizer)
        ]
    corpus = data if isinstance(data, Corpus) else Corpus([data] if isinstance(data, Mapping) else data)
    if tokenizer is None and corpus.needs_tokenizer():
        raise ValueError(f"{argument}= holds text, which needs tokenizer=")
    samples = [
        row
        for name, piece in corpus.draw(tokenizer, adapter.context_length(model))
        for row in _unpadded(_sample_of(piece, argument, model, adapter)._replace(slice=name))
        if row.call.tensors() and row.call.tensors()[0].numel()
    ]
    if not samples:
        raise ValueError(f"{argument}= holds no samples")
    return samples


def as_call(batch: Any, argument: str, model: nn.Module) -> Call:
    """Arguments go by name where they can, so that a mask is known for one wherever it was passed."""
    if isinstance(batch, Mapping):
        call = Call((), dict(batch))
    elif isinstance(batch, Tensor | tuple | list):
        call = Call((batch,) if isinstance(batch, Tensor) else tuple(batch), {})
    else:
        raise TypeError(f"{argument}= has a {type(batch).__name__}, where a tensor, a tuple or a mapping should be")
    signature = inspect.signature(type(model).forward)
    if isinstance(batch, Mapping) and len(signature.parameters) == 2 and signature.parameters.keys().isdisjoint(batch):
        only = list(signature.parameters.values())[1]
        if only.kind == only.POSITIONAL_OR_KEYWORD:
            return Call((dict(batch),), {})  # The model takes the whole batch as its one argument.
    try:
        signature.bind(model, *call.args, **call.kwargs)
    except TypeError as error:
        raise TypeError(f"A batch of {argument}= does not fit {type(model).__name__}.forward: {error}") from None
    later = list(signature.parameters.values())[2 : len(call.args) + 1]
    if len(later) != len(call.args) - 1 or any(
        parameter.kind != parameter.POSITIONAL_OR_KEYWORD for parameter in later
    ):
        return call
    named = {parameter.name: value for parameter, value in zip(later, call.args[1:], strict=True)}
    return Call(call.args[:1], named)


def _parameters(model: nn.Module) -> list[inspect.Parameter]:
    return list(inspect.signature(type(model).forward).parameters.values())[1:]


def _is_sliced(data: Any, model: nn.Module) -> bool:
    """Whether this maps names to data, and is not one batch."""
    if not isinstance(data, Mapping) or not data or any(each.name in data for each in _parameters(model)):
        return False
    return not any(isinstance(value, Tensor) or _is_numbers(value) for value in data.values())


def _is_numbers(value: Any) -> bool:
    return _is_numbers(value[0]) if isinstance(value, list | tuple) and value else isinstance(value, int | float)


def _sample_of(piece: Piece, argument: str, model: nn.Module, adapter: Adapter) -> Sample:
    if isinstance(piece.content, Batch):
        batch, labels = _without_labels(piece.content.value, model)
        call = as_call(batch, argument, model)
        labels = _named_labels(call.kwargs) if labels is None else labels
    else:
        call, labels = Call((torch.tensor([piece.content]),), {}), piece.label
    call = adapter.prepare(model, call)
    return Sample(call, labels=_classes(labels, call))


def _named_labels(batch: Mapping[str, Any]) -> Any:
    return next((batch[name] for name in _LABELS if name in batch), None)


def _without_labels(batch: Any, model: nn.Module) -> tuple[Any, Any]:
    """The batch as `forward` takes it, and what may be its labels."""
    parameters = _parameters(model)
    if isinstance(batch, tuple | list) and _ends_with_labels(batch, parameters):
        return batch[0] if len(batch) == 2 and isinstance(batch[0], Mapping) else batch[:-1], batch[-1]
    if not isinstance(batch, Mapping):
        return batch, None
    names, labels = {each.name for each in parameters}, _named_labels(batch)
    if names.isdisjoint(batch):  # The model takes the batch whole, or under any names.
        return batch, labels
    if any(each.kind == each.VAR_KEYWORD for each in parameters):
        names.add("labels")  # They may be an encoder-decoder's targets.
    unwanted = _LABELS if _are_names(labels) else set(_LABELS) - names
    return {name: value for name, value in batch.items() if name not in unwanted}, labels


def _ends_with_labels(batch: tuple[Any, ...] | list[Any], parameters: list[inspect.Parameter]) -> bool:
    """An integer for each row, for which `forward` has no place."""
    if len(batch) < 2 or not _is_whole(batch[-1]) or batch[-1].ndim != 1:
        return False
    inputs = tensors_in(dict(batch[0]) if isinstance(batch[0], Mapping) else batch[0])
    if not inputs or inputs[0].shape[:1] != batch[-1].shape:
        return False
    places = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    if len(batch) > len(places):
        return not any(each.kind == each.VAR_POSITIONAL for each in parameters)
    place = places[len(batch) - 1]
    is_other = isinstance(place.default, bool) or (place.default is None and place.name.endswith(_NEVER_LABELS))
    return is_other and inputs[0].ndim > 1


def _classes(labels: Any, call: Call) -> Labels | None:
    """None for labels of tokens, and for scores. A negative one stands for a withheld answer."""
    inputs = next(iter(call.tensors()), None)
    if labels is None or inputs is None or not inputs.ndim or "decoder_input_ids" in call.kwargs:
        return None
    if _are_names(labels):
        names = [labels] if isinstance(labels, str) else list(labels)
        return names if len(names) == len(inputs) else None
    if not (isinstance(labels, Tensor) or _is_numbers(labels)):
        return None
    labels = torch.atleast_1d(torch.as_tensor(labels))
    is_one_a_row = labels.shape == inputs.shape[:1] or labels.shape == (len(inputs), 1) != inputs.shape
    return labels.flatten().long() if is_one_a_row and _is_whole(labels) and (labels >= 0).any() else None


def _are_names(labels: Any) -> bool:
    return isinstance(labels, str | list | tuple) and all(isinstance(label, str) for label in labels)


def _is_whole(value: Any) -> bool:
    """Integers, or the float ones and zeros of a binary loss."""
    if not isinstance(value, Tensor) or value.is_complex():
        return False
    return not value.is_floating_point() or bool(((value == 0) | (value == 1)).all())


def _unpadded(sample: Sample) -> Iterator[Sample]:
    call, labels = sample.call, sample.labels
    masks = {name: call.kwargs[name] for name in (_MASK, _DECODER_MASK) if _is_padding(call.kwargs.get(name), call)}
    if all(mask.all() for mask in masks.values()):
        yield sample
        return
    count = len(next(iter(masks.values())))

    def row_of(name: str, value: Any, row: int) -> Any:
        if not isinstance(value, Tensor) or value.shape[:1] != (count,):
            return value
        mask = masks.get(_DECODER_MASK if name.startswith("decoder_") else _MASK)
        if mask is None or value.shape[:2] != mask.shape:
            return value[row, None]
        return value[row, mask[row].bool()][None]

    for row in range(count):
        if all(mask[row].any() for mask in masks.values()):
            args = tuple(row_of("", value, row) for value in call.args)
            kwargs = {name: row_of(name, value, row) for name, value in call.kwargs.items()}
            yield Sample(Call(args, kwargs), sample.slice, None if labels is None else labels[row : row + 1])


def _is_padding(mask: Any, call: Call) -> bool:
    """Ones and zeros over the batch and positions of another input; not an additive or a causal mask."""
    if not isinstance(mask, Tensor) or mask.ndim != 2 or not ((mask == 0) | (mask == 1)).all():
        return False
    if mask.dtype == torch.bool or mask.is_floating_point():
        is_causal = len(mask) == mask.shape[1] > 2 and torch.equal(mask, torch.ones_like(mask).tril())
        if is_causal or not mask.any():
            return False
    return any(other is not mask and other.shape[:2] == mask.shape for other in call.tensors())
