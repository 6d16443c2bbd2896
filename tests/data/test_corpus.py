import os
import pickle
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from megatron.data.corpus import Corpus
from megatron.data.index import Index
from megatron.data.writer import IndexWriter
from megatron.errors import UsageError
from tests.data import files

DOCUMENTS = files.documents(5)


def sequences_of(corpus):
    return [corpus.read(sequence).tolist() for sequence in range(len(corpus.lengths))]


def test_an_index_that_leaves_out_eod_is_read_as_it_was_meant(tmp_path, caplog):
    # Two sentences, an empty document, one sentence.
    meant = [[1, 2], [3, 99], [4, 5, 6, 99]]
    corpus = Corpus(files.write(tmp_path / "a", meant, lengths=[2, 1, 3], boundaries=[0, 2, 2, 3]))
    assert sequences_of(corpus) == sequences_of(pickle.loads(pickle.dumps(corpus))) == meant
    assert "--append-eod" in caplog.text


def test_surplus_tokens_that_are_not_eod_are_refused(tmp_path):
    prefix = files.write(tmp_path / "a", [[1, 2, 3], [4, 5, 6]], lengths=[2, 2])
    with pytest.raises(UsageError, match=r"has 12 bytes but a\.idx describes 8"):
        Corpus(prefix)


def test_overflowed_offsets_are_recomputed(tmp_path):
    assert sequences_of(Corpus(files.write(tmp_path / "a", [[1, 2], [3]], offsets=[0, -(2**31)]))) == [[1, 2], [3]]


@pytest.mark.parametrize("place", range(3))
def test_one_wrong_offset_changes_no_token(place, tmp_path):
    offsets = [offset + 2 * (index == place) for index, offset in enumerate([0, 4, 6])]
    assert sequences_of(Corpus(files.write(tmp_path / "a", [[1, 2], [3], [4]], offsets=offsets))) == [[1, 2], [3], [4]]


@pytest.mark.parametrize("ending", ["bin", "idx"])
def test_a_file_cut_at_any_length_is_refused_by_name(tmp_path, ending):
    prefix = files.write(tmp_path / "a", DOCUMENTS)
    path = Path(f"{prefix}.{ending}")
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(UsageError, match=rf"a\.{ending} .*(truncated|not a dataset index).*rerun preprocessing"):
            Corpus(prefix)


@pytest.mark.parametrize("typed", ["a", "a_text_document.bin"])
def test_a_wrong_prefix_is_shown_the_datasets_beside_it(tmp_path, typed):
    prefix = files.write(tmp_path / "a_text_document", DOCUMENTS)
    with pytest.raises(UsageError, match=f"does not exist.*such as {prefix}$"):
        Corpus(str(tmp_path / typed))


def test_a_legacy_index_is_refused_with_the_command_that_converts_it(tmp_path):
    with pytest.raises(UsageError, match=r"legacy lazy format.*megatron merge --input"):
        Corpus(files.write_legacy(tmp_path / "a", DOCUMENTS))


def test_a_dataset_without_tokens_is_refused(tmp_path):
    with pytest.raises(UsageError, match="holds no tokens"):
        Corpus(files.write(tmp_path / "a", []))


def test_offsets_past_four_gigabytes_are_exact(tmp_path):
    with ExitStack() as cleanup:
        writer = IndexWriter(tmp_path / "a.idx", np.dtype(np.int32), cleanup)
        for count in (2, 1):
            writer.add(Index(writer.dtype, np.full(count, 2**29, np.int32), np.arange(count + 1)))
        writer.close()
    assert np.fromfile(tmp_path / "a.idx", "<i8", count=3, offset=34 + 3 * 4).tolist() == [0, 2**31, 2**32]
    with (tmp_path / "a.bin").open("wb") as sparse:
        sparse.seek(3 * 2**31 - 4)
        sparse.write(np.int32(7).tobytes())
    assert Corpus(str(tmp_path / "a")).read(2, 2**29 - 2).tolist() == [0, 7]
