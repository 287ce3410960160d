"""GGUF files of a Llama model, for llama.cpp."""

import ctypes
import tempfile
from pathlib import Path

import torch
from torch import nn


def write_quantized(model: nn.Module, format_name: str, path: Path) -> None:
    """By llama.cpp's own quantizer with its defaults, which give the head of a 4-bit model more bits."""
    import llama_cpp
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{format_name}"), torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        unrounded = Path(folder, "float32.gguf")
        _write_float(model, unrounded)
        if llama_cpp.llama_model_quantize(bytes(unrounded), bytes(path), ctypes.byref(settings)):
            raise RuntimeError("llama.cpp could not quantize the GGUF file")


def _write_float(model: nn.Module, path: Path) -> None:
    """With no tokenizer."""
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring channels of a head, and transformers its two halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
