"""From path flags to the training, validation and test datasets, in Megatron-DeepSpeed's order."""

import math
from collections.abc import Sequence

from megatron.config.run import DataConfig
from megatron.data.blend import BlendedDataset
from megatron.data.cache import IndexCache
from megatron.data.corpus import Corpus
from megatron.data.shares import split_ranges, weighted_prefixes
from megatron.data.windows import GPTDataset
from megatron.errors import UsageError

SampleDataset = GPTDataset | BlendedDataset
Datasets = tuple[SampleDataset | None, SampleDataset | None, SampleDataset | None]

SPLITS = ("train", "valid", "test")


class SplitBuilder:
    """Builds the splits of one configuration, and opens each corpus once."""

    def __init__(self, config: DataConfig, seed: int, return_doc_ids: bool = False) -> None:
        self.config, self.seed, self.return_doc_ids = config, seed, return_doc_ids
        self._corpora: dict[str, Corpus] = {}
        separate = [f"--{split}-data-path" for split in SPLITS if getattr(config, f"{split}_data_path")]
        if config.data_path and separate:
            raise UsageError(f"--data-path and {separate[0]} cannot be used together; remove one")
        # megatron-core's index builder aborts the process on less.
        if config.seq_length < 2:
            raise UsageError(f"--seq-length {config.seq_length} must be at least 2")
        if not 0 <= seed < 2**32:
            raise UsageError(f"--seed {seed} must be from 0 to {2**32 - 1}")

    def build(self, split: str, samples: int) -> SampleDataset | None:
        """The split's dataset, or None if the configuration gives it no sequences."""
        flag = "--data-path" if self.config.data_path else f"--{split}-data-path"
        words = self.config.data_path or getattr(self.config, f"{split}_data_path")
        if not words:
            return None
        shares, prefixes = zip(*weighted_prefixes(flag, words), strict=True)
        if not any(self._sequences(split, prefix) for prefix in prefixes):
            return None
        if len(words) == 1:
            return self._windows(split, prefixes[0], samples)
        if not samples:
            return None
        sizes = [math.ceil(samples * share * 1.005) for share in shares]
        parts = [self._windows(split, prefix, size) for prefix, size in zip(prefixes, sizes, strict=True)]
        return BlendedDataset(parts, shares, sum(sizes), self._cache(prefixes[0]))

    def _corpus(self, prefix: str) -> Corpus:
        if prefix not in self._corpora:
            self._corpora[prefix] = Corpus(prefix)
        return self._corpora[prefix]

    def _cache(self, prefix: str) -> IndexCache:
        return IndexCache.for_dataset(prefix, self.config.data_cache_path)

    def _sequences(self, split: str, prefix: str) -> range:
        count = len(self._corpus(prefix).lengths)
        return split_ranges(self.config.split, count)[SPLITS.index(split)] if self.config.data_path else range(count)

    def _windows(self, split: str, prefix: str, samples: int) -> GPTDataset:
        corpus, sequences = self._corpus(prefix), self._sequences(split, prefix)
        tokens = corpus.lengths[sequences.start : sequences.stop].sum()
        if tokens < 2:
            way_out = f"add text or change --split {self.config.split!r}" if self.config.data_path else "add text"
            raise UsageError(
                f"the {split} split of {prefix} has {tokens} tokens in {len(sequences)} of its {len(corpus.lengths)} "
                f"sequences, too few to make a sample; {way_out}"
            )
        return GPTDataset(
            corpus,
            sequences,
            samples=int(samples),
            seq_length=self.config.seq_length,
            seed=self.seed,
            cache=self._cache(prefix),
            return_doc_ids=self.return_doc_ids,
        )


def build_train_valid_test_datasets(
    data_prefix: Sequence[str] | None,
    data_impl: str,
    splits_string: str,
    train_valid_test_num_samples: Sequence[int],
    seq_length: int,
    seed: int,
    skip_warmup: bool = True,
    train_data_prefix: Sequence[str] | None = None,
    valid_data_prefix: Sequence[str] | None = None,
    test_data_prefix: Sequence[str] | None = None,
    return_doc_ids: bool = False,
    *,
    data_cache_path: str | None = None,
) -> Datasets:
    """Megatron-DeepSpeed's call. A split without sequences is None.

    `data_impl` and `skip_warmup` change nothing: the files name their own format, and are read as needed.
    """
    if data_impl not in ("infer", "mmap", "lazy", "cached"):
        raise UsageError(f"--data-impl {data_impl} is not a dataset format; use mmap")
    config = DataConfig(
        seq_length=seq_length,
        data_path=_words(data_prefix),
        split=splits_string,
        train_data_path=_words(train_data_prefix),
        valid_data_path=_words(valid_data_prefix),
        test_data_path=_words(test_data_prefix),
        data_cache_path=data_cache_path,
    )
    builder = SplitBuilder(config, seed, return_doc_ids)
    train, valid, test = map(builder.build, SPLITS, train_valid_test_num_samples)
    return train, valid, test


def _words(paths: Sequence[str] | None) -> tuple[str, ...]:
    return (paths,) if isinstance(paths, str) else tuple(paths or ())
