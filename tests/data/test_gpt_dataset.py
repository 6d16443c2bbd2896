import itertools
import random
from collections import Counter

import numpy as np
import pytest

from megatron.config.run import DataConfig
from megatron.data.gpt_dataset import build_train_valid_test_datasets
from megatron.data.loader import build_datasets
from megatron.data.shares import split_ranges
from megatron.errors import UsageError
from tests.data import files


def texts(dataset):
    return [dataset[index]["text"].tolist() for index in range(len(dataset))]


def expected_samples(documents, wanted, s, seed):
    """The documented order, on plain lists."""
    tokens = sum(map(len, documents))
    epochs = next(count for count in itertools.count(1) if (count * tokens - 1) // s >= wanted)
    earlier = ((epochs - 1) * tokens - 1) // s
    apart = epochs > 1 and wanted - earlier < int(0.8 * ((tokens - 1) // s))
    generator = np.random.RandomState(seed)

    def shuffled(items, cut):
        parts = [items[:cut], items[cut:]] if apart else [items]
        return [part[place] for part in parts for place in generator.permutation(len(part))]

    stream = list(itertools.chain(*shuffled(documents * epochs, len(documents) * (epochs - 1))))
    return shuffled([stream[start : start + s + 1] for start in range(0, len(stream) - s, s)], earlier)


def test_samples_are_shuffled_windows_of_shuffled_documents(tmp_path):
    draw = random.Random(0)
    for case in range(60):
        documents = files.documents(draw.randint(1, 20), seed=case)
        documents.insert(draw.randrange(len(documents)), [])
        prefix = files.write(tmp_path / str(case), documents)
        wanted, s = draw.randint(1, 40), draw.randint(2, 20)
        train, valid, test = build_train_valid_test_datasets([prefix], "mmap", "1", [wanted, 1, 1], s, case)
        assert texts(train) == expected_samples(documents, wanted, s, case)
        assert train[0]["text"].dtype == np.int64 and valid is test is None


def test_each_split_reads_only_its_own_documents(tmp_path):
    documents = files.documents(20)
    config = DataConfig(seq_length=4, data_path=(files.write(tmp_path / "a", documents),), split="7/2/1")
    parts = documents[:14], documents[14:18], documents[18:]
    for dataset, own in zip(build_datasets(config, (30, 30, 30), seed=3), parts, strict=True):
        assert texts(dataset) == expected_samples(own, 30, 4, 3)


def test_splits_cover_every_sequence_once():
    for split, count in itertools.product(["969, 30, 1", "1,1,1", "0,1,1", "1,1", "0,0,1", "5"], range(1, 40)):
        assert list(itertools.chain(*split_ranges(split, count))) == list(range(count))


def test_separate_paths_are_used_whole(tmp_path):
    first, second = files.documents(6), files.documents(4, first=1000)
    a, b = files.write(tmp_path / "a", first), files.write(tmp_path / "b", second)
    config = DataConfig(seq_length=4, train_data_path=(a,), valid_data_path=(b,))
    train, valid, test = build_datasets(config, (5, 5, 5), seed=1)
    assert (texts(train), texts(valid)) == (expected_samples(first, 5, 4, 1), expected_samples(second, 5, 4, 1))
    assert test is None


def test_empty_and_unwanted_splits_are_none(tmp_path):
    prefix = files.write(tmp_path / "a", files.documents(5))
    default = build_datasets(DataConfig(seq_length=4, data_path=(prefix,)), (4, 4, 4), seed=1)
    unwanted = build_datasets(DataConfig(seq_length=4, data_path=(prefix,), split="3,1,1"), (0, 4, 0), seed=1)
    assert [dataset is None for dataset in (*default, *unwanted)] == [False, True, True, True, False, True]


def test_doc_ids_name_the_documents_in_a_sample(tmp_path):
    prefix = files.write(tmp_path / "a", [[number] * 3 for number in range(9)])
    train, _, _ = build_train_valid_test_datasets([prefix], "infer", "1", [4, 0, 0], 5, 1, return_doc_ids=True)
    assert train[2]["doc_ids"].tolist() == list(dict.fromkeys(train[2]["text"].tolist()))


def blend(tmp_path, weights, samples):
    """Part n holds ten samples an epoch, of tokens from 1000 n."""
    words = []
    for part, weight in enumerate(weights):
        words += [str(weight), files.write(tmp_path / str(part), [range(1000 * part, 1000 * part + 41)])]
    return build_datasets(DataConfig(seq_length=4, data_path=tuple(words), split="1"), (samples, 0, 0), seed=1)[0]


def test_a_blend_keeps_to_its_weights_from_the_start(tmp_path):
    parts = [text[0] // 1000 for text in texts(blend(tmp_path, [0, 6, 3, 1], 100))]
    assert Counter(parts[:10]) == {1: 6, 2: 3, 3: 1}
    assert Counter(parts[:100]) == {1: 60, 2: 30, 3: 10}


@pytest.mark.parametrize("weights", [[0.001, 0.999], [0.999, 0.001], [0.97, *[0.001] * 30]])
def test_extreme_blends_never_read_past_the_end_of_a_part(tmp_path, weights):
    for samples in (1, 9, 10, 20, 1000):
        read = texts(blend(tmp_path, weights, samples))
        assert len(read) >= samples and {len(text) for text in read} == {5}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "give --data-path or --train-data-path"),
        ({"data_path": ("a",), "split": "0,1"}, "leaves nothing of a to train on"),
        ({"data_path": ("a",), "split": "9,1"}, "valid split of a has 1 tokens.*change --split"),
        ({"data_path": ("1", "a", "1", "b"), "split": "4,1"}, "valid split of b has 0 tokens"),
        *(({"data_path": ("a",), "split": text}, "--split") for text in ("1,1,1,1", "0", "2,-1", "a,b", "nan", "")),
        *(({"data_path": words}, "a weight before each") for words in (("a", "b"), ("1", "a", "1"), ("0", "a"))),
        ({"data_path": ("a",), "valid_data_path": ("b",)}, "--data-path and --valid-data-path"),
        ({"data_path": ("a",), "seq_length": 1}, "--seq-length 1"),
    ],
)
def test_a_configuration_that_cannot_give_samples_is_refused(tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    files.write("a", [*files.documents(9), [1]])
    files.write("b", files.documents(1))
    with pytest.raises(UsageError, match=cause):
        build_datasets(DataConfig(**{"seq_length": 4, **options}), (4, 4, 4), seed=1)
