"""llama.cpp's Q8_0, on a GGUF file written from a Llama model."""

import ctypes
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from bench.runners import Runner


class LlamaCpp(Runner):
    def __init__(self, model: nn.Module, context: int, flash_attention: bool) -> None:
        import llama_cpp
        from llama_cpp._logger import set_verbose

        set_verbose(False)
        self.last_logits = lambda: llama_cpp.llama_get_logits_ith(self.llama.ctx, -1)
        self.vocabulary, threads = model.config.vocab_size, torch.get_num_threads()
        with tempfile.TemporaryDirectory() as folder:
            unrounded, rounded = Path(folder, "float32.gguf"), Path(folder, "q8_0.gguf")
            write_gguf(model, unrounded)
            settings = llama_cpp.llama_model_quantize_default_params()
            settings.ftype, settings.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, threads
            if llama_cpp.llama_model_quantize(bytes(unrounded), bytes(rounded), ctypes.byref(settings)):
                raise RuntimeError("llama.cpp could not quantize the GGUF file")
            self.llama = llama_cpp.Llama(
                str(rounded),
                n_ctx=context,
                n_threads=threads,
                n_threads_batch=threads,
                flash_attn=flash_attention,
                use_mmap=False,
                verbose=False,
            )

    def prefill(self, tokens: Tensor) -> None:
        self.llama.reset()
        self._next_token(tokens[0].tolist())

    def decode(self, prompt: Tensor, count: int, is_enough: Callable[[], bool]) -> None:
        self.llama.reset()
        tokens = prompt[0].tolist()
        for _ in range(count):
            tokens = [self._next_token(tokens)]
            if is_enough():
                break

    def _next_token(self, tokens: list[int]) -> int:
        """Greedy, without the binding's sampler, whose cost is not llama.cpp's."""
        self.llama.eval(tokens)
        return int(np.ctypeslib.as_array(self.last_logits(), (self.vocabulary,)).argmax())


def write_gguf(model: nn.Module, path: Path) -> None:
    """In float32, with no tokenizer."""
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
