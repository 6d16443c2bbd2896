"""Training samples from one corpus: shuffled documents, joined and cut into shuffled windows."""

import numpy as np
import psutil
from torch.utils.data import Dataset

from megatron.data.cache import IndexCache
from megatron.data.core import window_starts
from megatron.data.corpus import Corpus
from megatron.errors import UsageError

Sample = dict[str, np.ndarray]


class GPTDataset(Dataset[Sample]):
    """At least `samples` windows of `seq_length + 1` tokens, from as many whole epochs as that takes."""

    def __init__(
        self,
        corpus: Corpus,
        sequences: range,
        *,
        samples: int,
        seq_length: int,
        seed: int,
        cache: IndexCache,
        return_doc_ids: bool = False,
    ) -> None:
        self.corpus = corpus
        self.return_doc_ids = return_doc_ids
        self._order = cache.get(
            (corpus.fingerprint, sequences, samples, seq_length, seed),
            ("doc_idx", "sample_idx", "shuffle_idx"),
            lambda: _sample_order(corpus.lengths, sequences, samples, seq_length, seed),
        )

    @property
    def doc_idx(self) -> np.ndarray:
        return self._order[0]

    @property
    def sample_idx(self) -> np.ndarray:
        return self._order[1]

    @property
    def shuffle_idx(self) -> np.ndarray:
        return self._order[2]

    def __len__(self) -> int:
        return len(self.shuffle_idx)

    def __getitem__(self, index: int) -> Sample:
        window = int(self.shuffle_idx[index])
        (first, start), (last, end) = self.sample_idx[window : window + 2].tolist()
        sequences = self.doc_idx[first : last + 1].tolist()
        # A window ends with the token that the next one starts with.
        pieces = [
            self.corpus.read(sequence, start if place == first else 0, end + 1 if place == last else None)
            for place, sequence in enumerate(sequences, first)
        ]
        sample = {"text": np.concatenate(pieces)}
        if self.return_doc_ids:
            sample["doc_ids"] = np.array(sequences, dtype=np.int64)
        return sample


def _sample_order(
    lengths: np.ndarray, sequences: range, samples: int, seq_length: int, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The order of the sequences, where each window starts in it (sequence, token), and the order of the windows."""
    tokens = int(lengths[sequences.start : sequences.stop].sum(dtype=np.int64))

    def windows_in(epochs: int) -> int:
        return (epochs * tokens - 1) // seq_length

    epochs = samples * seq_length // tokens + 1
    # For each sequence of each epoch an int32, and for each window three.
    needed = 4 * (epochs * len(sequences) + 3 * windows_in(epochs))
    if needed > psutil.virtual_memory().total + psutil.swap_memory().total:
        raise UsageError(
            f"{samples:,} samples of {seq_length} tokens are {epochs:,} epochs of this data, and their order alone "
            f"needs {needed / 2**30:,.0f} GiB, more than the machine has; "
            "check --train-iters, --eval-iters and the batch size"
        )
    # A last epoch that the run reads only part of is shuffled apart, so that the others are read in full.
    apart = epochs > 1 and samples - windows_in(epochs - 1) < int(0.8 * windows_in(1))
    random = np.random.RandomState(seed)

    def shuffle(values: np.ndarray, before_last_epoch: int) -> np.ndarray:
        if apart:
            random.shuffle(values[:before_last_epoch])
            random.shuffle(values[before_last_epoch:])
        else:
            random.shuffle(values)
        return values

    one_epoch = np.arange(sequences.start, sequences.stop, dtype=np.int32)
    doc_idx = shuffle(np.tile(one_epoch, epochs), (epochs - 1) * len(sequences))
    sample_idx = window_starts(lengths, doc_idx, seq_length, epochs, tokens)
    windows = np.arange(windows_in(epochs), dtype=np.uint32 if windows_in(epochs) < 2**32 else np.int64)
    return doc_idx, sample_idx, shuffle(windows, windows_in(epochs - 1))
