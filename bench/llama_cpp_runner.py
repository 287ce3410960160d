"""llama.cpp through its C interface: the binding's own loop and sampler have costs that are not llama.cpp's."""

import ctypes
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.jobs import DECODE_STEPS, PROMPT_TOKENS, Job
from bench.runners import Chooser, Runner, Stopper

# llama.cpp rounds the cache of each sequence to a multiple of this.
CELLS = 256


class LlamaCpp(Runner):
    def __init__(self, path: Path, flash_attention: bool) -> None:
        import llama_cpp
        from llama_cpp._logger import set_verbose

        set_verbose(False)
        llama_cpp.llama_backend_init()
        self.api, self.flash_attention = llama_cpp, flash_attention
        settings = llama_cpp.llama_model_default_params()
        settings.n_gpu_layers, settings.load_mode = 0, llama_cpp.LLAMA_LOAD_MODE_NONE
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), settings)
        if not self.model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        # The embedding is also the head, and the file has no tokenizer: every step reads all of it.
        self.weight_bytes = path.stat().st_size
        self.contexts: dict[Job, Any] = {}

    def prepare(self, job: Job, inputs: Tensor) -> None:
        if job in self.contexts:
            return
        settings = self.api.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.flash_attn_type = int(self.flash_attention)
        settings.n_ctx = job.batch * CELLS * math.ceil((job.length + DECODE_STEPS * job.decodes) / CELLS)
        settings.n_batch = max(settings.n_batch, job.length)
        # A lone sequence has the same cache either way, and `_fill` needs a spare one that shares it.
        settings.kv_unified = job.batch == 1
        settings.n_seq_max = 2 if job.has_made_up_context and job.batch == 1 else job.batch
        self.contexts[job] = self.api.llama_init_from_model(self.model, settings)
        if not self.contexts[job]:
            raise RuntimeError(f"llama.cpp could not make a context for {job}")
        if job.decodes:
            self._fill(job, inputs)

    def run_pass(self, job: Job, batch: Tensor) -> Tensor:
        self._keep(job, 0)
        return torch.from_numpy(self._evaluate(job, batch.tolist(), 0).copy())

    def decode(self, job: Job, prompt: Tensor, count: int, is_enough: Stopper, choose: Chooser | None = None) -> None:
        self.prepare(job, prompt)
        position = job.length - 2
        self._keep(job, position)
        tokens = prompt[:, position:].tolist()
        for _ in range(count):
            logits = self._evaluate(job, tokens, position)
            position += len(tokens[0])
            tokens = (choose(torch.from_numpy(logits)) if choose else logits.argmax(-1))[:, None].tolist()
            if is_enough():
                break

    def _fill(self, job: Job, inputs: Tensor) -> None:
        """Reads one prompt, and gives every sequence as many copies of its keys and values as the context holds."""
        api, context = self.api, self.contexts[job]
        memory = api.llama_get_memory(context)
        if not job.has_made_up_context:
            self._evaluate(job, inputs[:1, : job.length - 2].tolist(), 0)
            for sequence in range(1, job.batch):
                api.llama_memory_seq_cp(memory, 0, sequence, -1, -1)
            return
        if job.batch > 1:
            raise NotImplementedError("a long context is filled for one sequence only")
        self._evaluate(job, inputs[:, :PROMPT_TOKENS].tolist(), 0)
        state = (ctypes.c_uint8 * api.llama_state_seq_get_size(context, 0))()
        api.llama_state_seq_get_data(context, state, len(state), 0)
        for start in range(PROMPT_TOKENS, job.length, PROMPT_TOKENS):
            # Restoring takes new cells of the cache, which the spare sequence then hands over.
            if not api.llama_state_seq_set_data(context, state, len(state), 1):
                raise RuntimeError("llama.cpp could not restore a sequence")
            api.llama_memory_seq_add(memory, 1, -1, -1, start)
            api.llama_memory_seq_cp(memory, 1, 0, -1, -1)
            api.llama_memory_seq_rm(memory, 1, -1, -1)

    def _keep(self, job: Job, length: int) -> None:
        memory = self.api.llama_get_memory(self.contexts[job])
        for sequence in range(job.batch):
            self.api.llama_memory_seq_rm(memory, sequence, length, -1)

    def _evaluate(self, job: Job, sequences: list[list[int]], position: int) -> np.ndarray:
        """Each sequence's last logits, valid until the next call."""
        context, length = self.contexts[job], len(sequences[0])
        batch = self.api.llama_batch_init(len(sequences) * length, 0, 1)
        batch.n_tokens = len(sequences) * length
        for index in range(batch.n_tokens):
            sequence, offset = divmod(index, length)
            batch.token[index], batch.pos[index] = sequences[sequence][offset], position + offset
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
            batch.logits[index] = offset == length - 1
        status = self.api.llama_decode(context, batch)
        self.api.llama_batch_free(batch)
        if status:
            raise RuntimeError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(self.api.llama_get_logits(context), (len(sequences), self.vocabulary))
