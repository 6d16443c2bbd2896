import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Paths that Megatron-DeepSpeed's scripts, or Lockstep's first release, import from.
POINTERS = ["arguments", "global_vars", "initialize", "optimizer", "run_config", "tokenizer", "utils"]
# A module may import from its own line and from those below it.
LAYERS = [
    ["__main__"],
    ["cli"],
    [*POINTERS, "text_generation"],
    ["compat"],
    ["any_model"],
    ["inference", "verification", "evaluation", "planning"],
    ["training"],
    ["checkpointing"],
    ["families"],
    ["data"],
    ["model"],
    ["execution"],
    ["parallel"],
    ["kernels"],
    ["config"],
    ["errors", "lazy", "__init__", "core"],
]


def test_imports_point_down():
    depth = {name: index for index, names in enumerate(LAYERS) for name in names}
    upward = []
    for path in (ROOT / "megatron").rglob("*.py"):
        own = path.relative_to(ROOT).with_suffix("").parts[1]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [(prefix + alias.name).split(".") for alias in node.names]
                upward += [
                    (path, name)
                    for name in names
                    if name[0] == "megatron" and depth[[*name, "__init__"][1]] < depth[own]
                ]
    assert not upward


def test_the_top_of_the_package_holds_only_pointers_and_what_every_package_needs():
    names = {path.stem for path in (ROOT / "megatron").glob("*.py")}
    assert names == {*POINTERS, "__init__", "__main__", "errors", "lazy"}
    for name in POINTERS:
        _docstring, *statements = ast.parse((ROOT / f"megatron/{name}.py").read_text()).body
        code = [ast.unparse(statement) for statement in statements]
        assert all(line.startswith(("from megatron.", "__all__ = ")) for line in code), name


def test_importing_the_package_and_the_model_is_silent_and_loads_no_heavy_dependency():
    program = """
import sys, megatron
assert "torch" not in sys.modules
import megatron.model, megatron.arguments
megatron.from_pretrained
assert not {"deepspeed", "megatron.core", "transformers"} & set(sys.modules)
import importlib.util
assert importlib.util.find_spec("megatron.core")
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
