import os
from pathlib import Path

import pytest

from megatron.cli.merge import main
from megatron.errors import UsageError
from tests.data import files

A, B = [[[1, 2], [3]], [], [[4]]], [[[5, 6]]]


@pytest.fixture(autouse=True)
def parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("parts").mkdir()
    Path("parts/notes.txt").touch()
    files.write("parts/b.v2", [[5, 6]])
    files.write("parts/a", [[1, 2], [3], [4]], boundaries=[0, 2, 2, 3])


def run(output="merged", source="parts"):
    main(["--input", source, "--output-prefix", output])
    return files.read(output)


def test_datasets_join_in_name_order_and_keep_their_documents():
    assert run() == A + B


def test_mixed_token_types_widen_with_a_warning(caplog):
    files.write("parts/c", [[70000]], dtype="int32")
    assert run() == [*A, *B, [[70000]]]
    assert "parts/c stores int32" in caplog.text


def test_an_output_inside_the_input_folder_is_not_merged_into_itself():
    assert run("parts/all") == run("./parts/../parts/all") == A + B


def test_an_output_that_would_replace_an_input_is_refused():
    before = files.snapshot(Path("parts"))
    with pytest.raises(UsageError, match="would replace a dataset"):
        run("parts/a")
    assert files.snapshot(Path("parts")) == before


def test_a_legacy_dataset_is_converted():
    assert run(source=files.write_legacy("old", [[1, 2], [3]])) == [[[1, 2]], [[3]]]


def test_an_index_that_leaves_out_eod_is_repaired_in_place():
    files.write("old", [[1, 2, 9], [3, 9]], lengths=[2, 1])
    assert run("old", source="old") == [[[1, 2, 9]], [[3, 9]]]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(Path("parts/a.idx").unlink, "a.idx does not exist"), (lambda: os.truncate("parts/a.bin", 2), "truncated")],
)
def test_a_damaged_input_stops_the_merge_and_the_old_output_survives(damage, cause):
    run()
    damage()
    with pytest.raises(UsageError, match=cause):
        run()
    assert files.read("merged") == A + B


def test_a_folder_without_datasets_is_refused():
    with pytest.raises(UsageError, match=r"holds no \.bin and \.idx"):
        run(source=".")


def test_every_input_is_merged_and_the_same_merge_can_be_repeated():
    Path("more").mkdir()
    files.write("more/c", [[7]])
    for _ in range(2):
        main(["--input", "parts", "--input", "more", "--output-prefix", "parts/all"])
        assert files.read("parts/all") == [*A, *B, [[7]]]
