"""The files that let onnxruntime-genai and Optimum generate from a decoder's folder."""

import json
from pathlib import Path
from typing import Any

from qpass.exporters.onnx.cached import PAST, PRESENT, Cached, FusedCached

_UNSTATED_CONTEXT = 2048


def write_client_files(interface: Cached, model_file: Path, tokenizer: Any) -> list[str]:
    """Returns notes on what is missing."""
    notes = []
    if not interface.decoder.save_client_files(model_file.parent, tokenizer):
        notes.append("No tokenizer was found for the model. To have one written beside it, pass tokenizer=.")
    if len({part.shape for part in interface.empty_cache}) > 1:
        return [*notes, "No genai_config.json: the model's layers have caches of different shapes."]
    text = json.dumps(_configuration(interface, model_file.name), indent=2)
    model_file.with_name("genai_config.json").write_text(text, encoding="utf-8")
    return notes


def _configuration(interface: Cached, filename: str) -> dict[str, Any]:
    facts, search = interface.decoder.settings()
    _, key_heads, _, head_size = interface.empty_cache[0].shape
    context = interface.decoder.context_length or _UNSTATED_CONTEXT
    decoder: dict[str, Any] = {
        "filename": filename,
        # Zero is onnxruntime's default of a thread for each core. genai's own is half of them.
        "session_options": {"intra_op_num_threads": 0, "provider_options": []},
        "head_size": head_size,
        "num_key_value_heads": key_heads,
        "num_hidden_layers": len(interface.empty_cache) // 2,
        **{name: facts.pop(name) for name in ("hidden_size", "num_attention_heads") if name in facts},
        "inputs": {"past_key_names": f"{PAST}key", "past_value_names": f"{PAST}value"},
        "outputs": {"present_key_names": f"{PRESENT}key", "present_value_names": f"{PRESENT}value"},
    }
    ends = facts.get("eos_token_id", 0)
    facts.setdefault("pad_token_id", ends[0] if isinstance(ends, list) else ends)
    # Only fused attention can write into a buffer of the full length.
    search["past_present_share_buffer"] = isinstance(interface, FusedCached)
    return {
        "model": {"type": "decoder", "context_length": context, **facts, "decoder": decoder},
        "search": {"max_length": context, **search},
    }
