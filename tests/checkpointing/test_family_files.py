"""A family is one short file and one row of the table. Nothing else in the package knows it."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import megatron
from megatron.families import FAMILIES
from tests.checkpointing.sources import convert, make_hf

PACKAGE = Path(megatron.__file__).parent


def names_in(path):
    """The strings and the imported modules of a source file."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (getattr(node, "module", None) or "").split(".")
            yield from (part for alias in node.names for part in alias.name.split("."))


def test_each_family_is_under_80_lines_and_is_named_only_by_its_file_and_its_row():
    names = {path.relative_to(PACKAGE).as_posix(): set(names_in(path)) for path in PACKAGE.rglob("*.py")}
    for model_type, family in FAMILIES.items():
        own_file = f"families/{model_type}.py"
        assert len((PACKAGE / own_file).read_text().splitlines()) < 80
        naming = {file for file, found in names.items() if found & {model_type, family.model_class}}
        assert naming == {own_file, "families/__init__.py"}


WITHOUT_QWEN2 = """
import pytest, torch, transformers
import megatron
from megatron.cli import convert
from megatron.errors import UsageError
from megatron.inference.hybrid import Generation

qwen2 = transformers.AutoModelForCausalLM.from_pretrained("qwen2")
with pytest.raises(UsageError, match="'qwen2' is not supported"):
    megatron.from_pretrained("qwen2")
with pytest.raises(UsageError, match="'qwen2'.* is not supported"):
    megatron.init_inference(qwen2)
with pytest.raises(UsageError, match="'qwen2'.* is not supported"):
    Generation(qwen2, 1, 1)
with pytest.raises(UsageError, match="no supported transformers model computes this one"):
    convert.main(["--input", "native", "--output", "exported", "--to", "hf"])

ids = torch.arange(12).view(2, 6)
llama = transformers.AutoModelForCausalLM.from_pretrained("llama")
torch.testing.assert_close(megatron.from_pretrained("llama")(ids)[0], llama(ids).logits)
"""


@pytest.mark.timeout(300)
def test_removing_a_familys_file_and_its_row_removes_the_family_and_no_other(tmp_path):
    make_hf(tmp_path / "qwen2", "qwen2")
    make_hf(tmp_path / "llama", "llama")
    convert(tmp_path / "qwen2", tmp_path / "native", "native")

    families = shutil.copytree(PACKAGE, tmp_path / "megatron") / "families"
    (families / "qwen2.py").unlink()
    table = families / "__init__.py"
    table.write_text(table.read_text().replace('    "qwen2",\n', ""))

    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-c", WITHOUT_QWEN2]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
