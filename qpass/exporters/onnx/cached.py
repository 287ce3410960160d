"""A decoder with its KV cache as inputs and outputs, under the names that onnxruntime-genai and Optimum use."""

import torch
from torch import Tensor, nn

from qpass.exporters.interface import Interface, Run
from qpass.exporters.onnx.cached_attention import cached_attention
from qpass.exporters.onnx.padding import pad_on_the_right, put_back
from qpass.graph.decoder import Decoder
from qpass.graph.nodes import Declined

PAST, PRESENT = "past_key_values.%d.", "present.%d."
# The trial: each row's padding on the left, and the tokens that each step takes.
_PADDING, _STEPS = (0, 3), (7, 3, 1, 1)


class Cached(Interface):
    """With the model's own attention. Positions count a row's real tokens."""

    def __init__(self, model: nn.Module, decoder: Decoder) -> None:
        super().__init__()
        self.model, self.decoder, self.empty_cache = model, decoder, decoder.empty_cache()
        parts = [(layer, part) for layer in range(len(self.empty_cache) // 2) for part in ("key", "value")]
        self._past_names = [PAST % layer + part for layer, part in parts]
        self.outputs = ["logits", *(PRESENT % layer + part for layer, part in parts)]
        past = [part.new_zeros(2, part.shape[1], 5, part.shape[3]) for part in self.empty_cache]
        self.inputs = self._named(decoder.random_tokens(2, 3), torch.ones(2, 8, dtype=torch.int64), past)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        tokens, mask, *past = tensors
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        return tuple(self.decoder.step(tokens, mask, positions, past))

    def free_axes(self, name: str) -> dict[int, str | None]:
        if name in self._past_names:
            return {0: "batch", 2: "past_length"}
        return {0: "batch", 1: "length" if name == "input_ids" else "total_length"}

    def trial(self, run: Run) -> list[Tensor]:
        tokens, mask = self._conversation()
        past, logits, seen = [part.expand(len(tokens), -1, -1, -1) for part in self.empty_cache], [], 0
        for step in tokens.split(_STEPS, 1):
            seen += step.shape[1]
            result, *past = run(self._named(step, mask[:, :seen].long(), past))
            logits.append(result)
        return [torch.cat(logits, 1)[mask]]

    def expected(self) -> list[Tensor]:
        alone = (row[None, real] for row, real in zip(*self._conversation(), strict=True))
        return [torch.cat([self.decoder.logits(row)[0] for row in alone])]

    def _conversation(self) -> tuple[Tensor, Tensor]:
        mask = torch.arange(sum(_STEPS)) >= torch.tensor(_PADDING)[:, None]
        return self.decoder.random_tokens(*mask.shape), mask

    def _named(self, tokens: Tensor, mask: Tensor, past: list[Tensor]) -> dict[str, Tensor]:
        return {"input_ids": tokens, "attention_mask": mask, **dict(zip(self._past_names, past, strict=True))}


class FusedCached(Cached):
    """With onnxruntime's attention, which takes padding only on the right.

    So each row's real tokens move to its start, and back before the head. The cache then holds no padding.
    """

    def __init__(self, model: nn.Module, decoder: Decoder) -> None:
        super().__init__(model, decoder)
        self._layers, sizes = decoder.attention_layers(), [part.shape[3] for part in self.empty_cache]
        if 2 * len(self._layers) != len(sizes):
            raise Declined("its attention cannot be replaced")
        if sizes[::2] != sizes[1::2] or any(size % 8 for size in sizes):
            raise Declined("its keys and values are not of one size, a multiple of 8")

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        tokens, mask, *past = tensors
        moved, places, last, bound, count = pad_on_the_right(tokens, mask)
        first = (last + 1 - count).long()
        positions = (first[:, None] + torch.arange(tokens.shape[1])).minimum(last.long()[:, None])
        lengths = last, bound, count
        present: list[Tensor] = []

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            layer, own = self._layers[len(present) // 2], past[len(present) :][:2]
            result, *longer = cached_attention(query, key, value, *own, *lengths, positions, mask.shape[1], *layer)
            present.extend(longer)
            return result.unflatten(2, (query.shape[1], query.shape[3]))

        return self.decoder.run_with(attend, lambda rows: put_back(rows, places), moved, positions), *present
