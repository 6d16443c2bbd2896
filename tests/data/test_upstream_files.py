"""Against files that Megatron-DeepSpeed itself wrote."""

import json
import shutil
from pathlib import Path

import pytest

from megatron.cli import merge, preprocess
from megatron.data.corpus import Corpus
from megatron.data.gpt_dataset import SPLITS, build_train_valid_test_datasets

DATA = Path(__file__).resolve().parents[3] / "shared/upstream/data"

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason=f"Megatron-DeepSpeed's sample datasets are not in {DATA}")


@pytest.mark.parametrize("name", ["one_epoch", "separate_last_epoch", "joint_last_epoch", "blend"])
def test_sample_order_is_upstreams(name, tmp_path):
    (case,) = [case for case in json.loads((DATA / "gpt_samples.json").read_text()) if case["name"] == name]
    paths = [str(DATA / word) if word.endswith("document") else word for word in case["data_path"]]
    datasets = build_train_valid_test_datasets(
        paths, "mmap", case["split"], case["num_samples"], case["seq_length"], case["seed"], data_cache_path=tmp_path
    )
    for split, dataset in zip(SPLITS, datasets, strict=True):
        expected = case[split]
        samples = [sample["text"].tolist() for sample in dataset]
        assert len(dataset) == len(samples) == expected.pop("len")
        assert samples[:16] == expected.pop("first")
        assert samples[-1] == expected.pop("last")
        assert {array: getattr(dataset, array).tolist() for array in expected} == expected


@pytest.mark.parametrize(
    ("name", "field"),
    [("a_text_document", "documents"), ("b_int32", "documents"), ("a_eod_text_document", "intended_documents")],
)
def test_upstreams_datasets_read_as_they_were_meant(name, field):
    corpus = Corpus(str(DATA / name))
    expected = json.loads((DATA / f"{name}.docs.json").read_text())[field]
    assert [corpus.read(sequence).tolist() for sequence in range(len(corpus.lengths))] == expected


def same_files(ours, name):
    return all(Path(f"{ours}{end}").read_bytes() == (DATA / f"{name}{end}").read_bytes() for end in (".bin", ".idx"))


def test_preprocessing_writes_upstreams_bytes(tmp_path):
    flags = ["--tokenizer-type", "NullTokenizer", "--vocab-size", "99"]
    preprocess.main(["--input", str(DATA / "a.jsonl"), "--output-prefix", str(tmp_path / "a"), *flags])
    assert same_files(tmp_path / "a_text_document", "a_text_document")


def test_merging_writes_upstreams_bytes(tmp_path):
    for path in DATA.glob("?_text_document.???"):
        shutil.copy(path, tmp_path)
    merge.main(["--input", str(tmp_path), "--output-prefix", str(tmp_path / "merged")])
    assert same_files(tmp_path / "merged", "merged_ab")


def test_upstreams_lazy_dataset_converts_to_its_mmap_twin(tmp_path):
    merge.main(["--input", str(DATA / "b_lazy"), "--output-prefix", str(tmp_path / "b")])
    assert same_files(tmp_path / "b", "b_int32")
