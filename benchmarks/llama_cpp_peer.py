"""llama.cpp as a peer: a transformers Llama written as a GGUF file, and greedy generation through the C interface."""

import ctypes
import itertools
import logging
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from torch import Tensor

_TYPES = {torch.float32: gguf.GGMLQuantizationType.F32, torch.bfloat16: gguf.GGMLQuantizationType.BF16}


def write_gguf(model: Any, path: Path) -> None:
    """The matrices keep the model's dtype. The file has no tokenizer, since both sides are given ids."""
    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise SystemExit(f"{config.name_or_path} is not a Llama with plain rotary positions, which this script needs")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        tensor = parameter.detach() if parameter.dim() == 2 else parameter.detach().float()
        if ".q_proj." in key or ".k_proj." in key:
            # llama.cpp turns neighbouring channels together, and transformers those that lie half a head apart.
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        name = names.get_name(key, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise SystemExit(f"llama.cpp has no name for {key}")
        writer.add_tensor(name, tensor.contiguous().view(torch.uint8).numpy(), raw_dtype=_TYPES[tensor.dtype])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Session:
    """One context of llama.cpp's, with its settings."""

    def __init__(self, model: Any, tokens: int, threads: int, batch: int, flash: bool, cache_type: int) -> None:
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_ubatch = tokens, tokens, batch
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash)
        settings.type_k = settings.type_v = cache_type
        self._context = llama_cpp.llama_init_from_model(model, settings)
        self._words = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def generate(self, prompt: list[int], tokens: int) -> None:
        logits = self._start(prompt)
        for _ in range(tokens - 1):
            logits = self._add([int(logits.argmax())])

    def logits(self, prompt: list[int], continuation: list[int]) -> Tensor:
        """After the prompt, and after each token of the continuation."""
        first = torch.tensor(self._start(prompt))
        return torch.stack([first, *(torch.tensor(self._add([token])) for token in continuation)])

    def _start(self, prompt: list[int]) -> np.ndarray:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        return self._add(prompt)

    def _add(self, ids: list[int]) -> np.ndarray:
        """The last token's logits, which are the only ones that it computes."""
        array = (ctypes.c_int32 * len(ids))(*ids)
        if status := llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(array, len(ids))):
            raise SystemExit(f"llama_decode failed with status {status}")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, -1), (self._words,))


def load(path: Path) -> Any:
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    if not model:
        raise SystemExit(f"llama.cpp could not load {path}")
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if has_avx2 and b"AVX2 = 1" not in llama_cpp.llama_print_system_info():
        raise SystemExit("llama.cpp was not built for this processor; build it with CMAKE_ARGS=-DGGML_NATIVE=ON")
    return model


def sessions(model: Any, dtype: torch.dtype, prompt: int, tokens: int) -> dict[str, Session]:
    """One for each choice of settings that might be the fastest."""
    cores = torch.get_num_threads()
    thread_counts = [cores, cores // 2] if cores >= 8 else [cores]
    batches = sorted({min(prompt, 128), prompt})
    caches = [gguf.GGMLQuantizationType.F16, _TYPES[dtype]]
    found = {}
    for threads, batch, flash, cache in itertools.product(thread_counts, batches, (False, True), caches):
        name = f"{threads} threads, batches of {batch}, flash attention {'on' if flash else 'off'}, {cache.name} cache"
        found[name] = Session(model, prompt + tokens, threads, batch, flash, cache)
    return found
