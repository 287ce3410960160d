"""Conversations in the forms that data sets have them, brought to the one that chat templates take."""

import json
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_KEYS = {"from": "role", "value": "content"}


class Conversation(NamedTuple):
    turns: list[dict[str, Any]]
    tools: list[Any] | None = None
    awaits_reply: bool = False  # It ends with the opening of the assistant's turn, as a served prompt does.

    def with_system(self, system: str | None) -> "Conversation":
        if not system or any(turn["role"] in ("system", "developer") for turn in self.turns):
            return self
        return self._replace(turns=[{"role": "system", "content": system}, *self.turns])

    def tokens(self, tokenizer: Any) -> list[int]:
        if not getattr(tokenizer, "chat_template", None):
            raise ValueError(
                "The data holds conversations, but the tokenizer has no chat template. "
                "Use the tokenizer of a chat model, set tokenizer.chat_template, or pass plain text"
            )
        if (self.tools or any("tool_calls" in turn for turn in self.turns)) and "tool" not in str(
            tokenizer.chat_template
        ):
            warnings.warn("The data has tools or tool calls, which this chat template leaves out", stacklevel=1)
        rendered = tokenizer.apply_chat_template(
            self.turns, tools=self.tools, add_generation_prompt=self.awaits_reply, tokenize=True, return_dict=True
        )
        return list(rendered["input_ids"])


def are_turns(value: Any) -> bool:
    turns = value if isinstance(value, list | tuple) else []
    return bool(turns) and all(isinstance(turn, Mapping) and "role" in _renamed(turn) for turn in turns)


def from_turns(turns: Any, tools: Any = None, system: str | None = None) -> Conversation:
    schemas = _without_nulls(parsed(tools, "tools")) or None
    return Conversation([_turn(turn) for turn in turns], schemas).with_system(system)


def parsed(value: Any, column: str) -> Any:
    """Tables hold nested values as JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value or "null")
    except json.JSONDecodeError as error:
        raise ValueError(f"the column {column!r} is not valid JSON: {error}") from None


def _renamed(turn: Mapping[Any, Any]) -> dict[str, Any]:
    names = [str(name).strip().casefold() for name in turn]
    return {_KEYS.get(name, name): value for name, value in zip(names, turn.values(), strict=True)}


def _turn(given: Mapping[Any, Any]) -> dict[str, Any]:
    turn = _without_nulls(_renamed(given))
    if "role" not in turn or turn.keys() == {"role"}:
        raise ValueError(f"a turn needs a role, and content or tool calls: {dict(given)}")
    role = str(turn["role"]).strip().casefold()
    turn = {"content": "", **turn, "role": _ROLES.get(role, role)}
    if role == "function_call":  # ShareGPT's form.
        turn = {"role": "assistant", "content": "", "tool_calls": [parsed(turn["content"], role)]}
    if calls := parsed(turn.pop("tool_calls", None), "tool_calls"):
        turn["tool_calls"] = [_tool_call(call) for call in calls]
    return turn


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's logs hold the arguments as a string, which a template would quote a second time."""
    call = call if "function" in call else {"type": "function", "function": call}
    arguments = parsed(call["function"].get("arguments"), "arguments")
    return call | {"function": call["function"] | {"arguments": arguments or {}}}


def _without_nulls(value: Any) -> Any:
    """Parquet gives every record the fields of all the others, as nulls."""
    if isinstance(value, Mapping):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
