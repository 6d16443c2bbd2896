"""Tokenize a corpus's files on several processes, and write the documents in their order."""

import logging
import multiprocessing
import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from megatron.data.inputs import Chunk, is_plain, read_chunks
from megatron.data.jsonl import EncodedChunk, Encoder
from megatron.data.tokenizer import Tokenizer
from megatron.data.writer import DatasetWriter, token_dtype, write_datasets
from megatron.errors import UsageError

_worker_encoder: Encoder  # Set once in each worker: a tokenizer is too large to send with every chunk.


def preprocess(
    paths: Sequence[Path],
    output_prefix: str,
    tokenizer: Tokenizer,
    *,
    keys: Sequence[str],
    append_eod: bool,
    workers: int,
) -> list[DatasetWriter]:
    """Write `OUTPUT_PREFIX_KEY_document.bin` and `.idx` for each key."""
    encoder = Encoder(tokenizer, list(dict.fromkeys(keys)), append_eod, token_dtype(tokenizer.vocab_size))
    size = sum(path.stat().st_size for path in paths) if all(map(is_plain, paths)) else None
    markers = Counter[str]()
    with write_datasets([f"{output_prefix}_{key}_document" for key in encoder.keys], encoder.dtype) as writers:
        with (
            closing(encode_in_order(encoder, read_chunks(paths, encoder.keys), workers)) as chunks,
            tqdm(desc="tokenizing", total=size, unit="B", unit_scale=True) as progress,
        ):
            for chunk in chunks:
                for writer, (tokens, index) in zip(writers, chunk.columns, strict=True):
                    writer.add_tokens(tokens)
                    writer.add_documents(index)
                progress.update(chunk.input_bytes)
                markers.update(chunk.markers)
        if not any(writer.index.tokens for writer in writers):
            raise UsageError(f"--input {' '.join(map(str, paths))} has no text under --json-keys {' '.join(keys)}")
    if markers and not tokenizer.parses_markers:
        logging.getLogger(__name__).warning(
            "warning: the text spells special tokens of the tokenizer, which were encoded as ordinary text: %s. "
            "If they are meant as those tokens, as after a chat template, add --parse-special-tokens",
            ", ".join(f"{marker} ({count})" for marker, count in markers.most_common(5)),
        )
    return writers


def encode_in_order(encoder: Encoder, chunks: Iterable[Chunk], workers: int) -> Generator[EncodedChunk, None, None]:
    if workers == 1:
        yield from map(encoder, chunks)
        return
    # Executor.map would read the whole input ahead of the workers.
    pending: deque[Future[EncodedChunk]] = deque()
    with ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(encoder,)) as pool:
        for chunk in chunks:
            pending.append(pool.submit(_encode, chunk))
            if len(pending) > 4 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _start_worker(encoder: Encoder) -> None:
    global _worker_encoder
    _worker_encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The workers already fill the cores.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    # An executor's workers wait for work forever once their parent has been killed.
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _encode(chunk: Chunk) -> EncodedChunk:
    return _worker_encoder(chunk)
