"""What one item of a source is: a text, a conversation or a ready batch, with its label and slice."""

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils import _pytree as pytree

from qpass.corpus import conversations
from qpass.corpus.conversations import Conversation

_TEXT = ("text", "content", "sentence", "document", "body", "code", "review", "article")
_CONVERSATION = ("messages", "conversations", "conversation")
_PROMPT = ("prompt", "instruction", "question", "input")
_RESPONSE = ("response", "completion", "output", "answer")
_LABEL = ("label", "labels")


class Batch(NamedTuple):
    """What the model takes as it is."""

    value: Any


class Record(NamedTuple):
    content: str | Conversation | Batch
    label: int | str | None = None
    slice: str | None = None


@dataclass(frozen=True)
class Fields:
    """The columns that the user has named."""

    text: str | None = None
    label: str | None = None
    slice_by: str | None = None

    def has_content(self, columns: Iterable[Any]) -> bool:
        wanted = [folded(self.text)] if self.text else [*_CONVERSATION, *_TEXT, *_PROMPT, "input_ids"]
        return any(folded(column) in wanted for column in columns)


def folded(column: Any) -> str:
    return str(column).strip().casefold()


def record_of(item: Any, fields: Fields) -> Record:
    if isinstance(item, Mapping):
        return _from_columns(dict(item), fields)
    if isinstance(item, str):
        return Record(item)
    return Record(conversations.from_turns(item) if conversations.are_turns(item) else Batch(item))


def rows_in(item: Any, fields: Fields) -> list[Any]:
    """The item itself; or the rows of a batch of texts, as a loader collates strings or records."""
    if _are_texts(item):
        return list(item)
    if not isinstance(item, Mapping) or "input_ids" in item or _holds_tensors(item):
        return [item]
    texts = next((value for name, value in item.items() if fields.has_content([name]) and _are_texts(value)), None)
    if not texts or not all(
        isinstance(each, list | tuple | Tensor) and len(each) == len(texts) for each in item.values()
    ):
        return [item]
    return [dict(zip(item, row, strict=True)) for row in zip(*item.values(), strict=True)]


def _are_texts(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(text, str) for text in value)


def _holds_tensors(item: Mapping[Any, Any]) -> bool:
    """Other than its labels, which a record of text may have as a tensor too."""
    inputs = [value for name, value in item.items() if folded(name) not in _LABEL]
    return any(isinstance(leaf, Tensor) or is_dataclass(leaf) for leaf in pytree.tree_leaves(inputs))


def _from_columns(item: Mapping[Any, Any], fields: Fields) -> Record:
    if _holds_tensors(item):
        slice_name = item.get(fields.slice_by)
        if isinstance(slice_name, str):
            return Record(Batch({k: v for k, v in item.items() if k != fields.slice_by}), slice=slice_name)
        if fields.slice_by:
            raise ValueError(f"slice_by={fields.slice_by!r} needs one name for a batch of tensors")
        return Record(Batch(item))
    columns = {folded(name): value.tolist() if hasattr(value, "tolist") else value for name, value in item.items()}
    for option, name in vars(fields).items():
        if name is not None and folded(name) not in columns:
            raise ValueError(f"{option}={name!r} is not among the columns {list(item)}")
    slice_name = None if fields.slice_by is None else columns[folded(fields.slice_by)]
    if fields.slice_by is not None:
        slice_name = "" if slice_name is None else str(slice_name).strip()
    if "input_ids" in item and fields.text is None:
        return Record(Batch(_tokenized(item, fields)), slice=slice_name)
    if not fields.has_content(columns):
        raise ValueError(f"none of the columns {list(item)} is known to hold the text. Name one with text=")
    content = _content(columns, fields)
    if content and slice_name == "":
        raise ValueError(f"the column {fields.slice_by!r} is empty, so the record is in no slice")
    return Record(content, _label(columns, fields), slice_name)


def _tokenized(item: Mapping[Any, Any], fields: Fields) -> dict[str, Any]:
    """A tokenized data set's row, without the text and other columns that it still carries."""
    batch = {name: value for name, value in item.items() if not isinstance(value, str) or name in _LABEL}
    batch.pop(fields.slice_by, None)
    return {"labels" if name == fields.label else name: value for name, value in batch.items()}


def _content(columns: dict[str, Any], fields: Fields) -> str | Conversation:
    names = [folded(fields.text)] if fields.text else [*_CONVERSATION, *_TEXT, *_PROMPT]
    name = next((name for name in names if columns.get(name) not in (None, "")), None)
    if name is None:
        return ""
    value = columns[name]
    if name in _CONVERSATION:
        value = conversations.parsed(value, name)
    if name in _PROMPT and fields.text is None and any(each in columns for each in _RESPONSE):
        value = _exchange(name, columns)
    if conversations.are_turns(value):
        return conversations.from_turns(value, columns.get("tools"), columns.get("system"))
    if isinstance(value, list) and not value:
        return ""
    if not isinstance(value, str | numbers.Number):
        raise ValueError(f"the column {name!r} holds a {type(value).__name__}, not a text or a list of turns")
    return str(value).strip()


def _exchange(prompt: str, columns: dict[str, Any]) -> list[Any]:
    """A prompt and its response as turns. Either may be turns already."""
    asked, answered = columns[prompt], next(columns[name] for name in _RESPONSE if name in columns)
    if prompt == "instruction" and (context := columns.get("input") or columns.get("context")):
        asked = f"{asked}\n\n{context}"
    turns = []
    for role, said in (("user", asked), ("assistant", answered)):
        if conversations.are_turns(said):
            turns += said
        elif said not in (None, ""):
            turns.append({"role": role, "content": str(said).strip()})
    return turns


def _label(columns: dict[str, Any], fields: Fields) -> int | str | None:
    names = [folded(fields.label)] if fields.label else _LABEL
    value = next((columns[name] for name in names if name in columns), None)
    spelled = "" if value is None else str(value).strip()
    if not spelled:
        return None
    number = number_in(spelled)
    if number is not None and number.is_integer():
        return int(number)
    if number is None and isinstance(value, str):
        return spelled
    if fields.label:
        raise ValueError(f"the label {value!r} is neither a class's number nor its name")
    return None  # A score, or a label for each token.


def number_in(cell: str) -> float | None:
    """Tables spell as text what JSON and Parquet hold as numbers and booleans."""
    try:
        return float({"true": "1", "false": "0"}.get(cell.casefold(), cell.replace(",", ".")))
    except ValueError:
        return None
