"""Prints the machine's facts and the verdict on each kernel."""

import platform
import sys
from collections.abc import Callable, Iterable
from importlib import metadata

import torch

import megatron
from megatron.config.run import OptimizerConfig
from megatron.errors import UsageError
from megatron.execution.compiled import require_compiler
from megatron.kernels import backends, checks, decoding, fused, native
from megatron.parallel import launch
from megatron.training.optimizers import check_optimizer

_PACKAGES = ("torch", "triton", "deepspeed", "megatron-core", "transformers")


def report() -> None:
    device = launch.local_device()
    print("Machine")
    for name, fact in _machine(device).items():
        _print_row(name, fact)

    failed = []
    fused_reasons = dict.fromkeys(checks.FUSED, native.MISSING if device.type == "cpu" else fused.unavailable(device))
    for title, reasons, checks_of in (
        ("Attention, forward and backward", backends.availability(device), checks.attention_checks),
        ("Decode attention", decoding.availability(device), checks.decode_checks),
        ("Fused kernels, forward and backward", fused_reasons, checks.fused_checks),
        ("Experts, forward and backward", dict.fromkeys(checks.EXPERTS), checks.expert_checks),
    ):
        print(f"\n{title}")
        for name, reason in reasons.items():
            if reason:
                _print_row(name, f"not available: {reason}")
            elif not _passes(name, checks_of(name, device)):
                failed.append(name)

    print("\nOptions")
    _print_row("apex", _availability(lambda: check_optimizer(OptimizerConfig(optimizer_backend="apex"))))
    _print_row("--compile", _availability(require_compiler))
    if failed:
        sys.exit(f"error: these kernels do not match the float64 reference here: {', '.join(failed)}")


def _machine(device: torch.device) -> dict[str, str]:
    processor = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    facts = {"device": f"CPU ({processor})"}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        kind = f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB)"
        facts = {"device": f"{torch.cuda.device_count()} x {kind}", "CPU": processor}
        facts |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
    facts |= {"Python": platform.python_version(), "Lockstep": megatron.__version__}
    for package in _PACKAGES:
        try:
            facts[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            facts[package] = "not installed"
    return facts


def _passes(name: str, cases: Iterable[checks.Check]) -> bool:
    """Runs a kernel's cases and prints the verdict. A case gives its error as a share of the allowed one."""
    shares, faults = [], []
    for case, run in cases:
        try:
            shares.append(run())
        except Exception as error:  # one broken kernel should not hide the verdict on the others
            faults.append(f"{case}: {type(error).__name__}: {error}")
            continue
        if not shares[-1] <= 1:
            faults.append(f"{case}: the error is {shares[-1]:.3g} times what is allowed")

    state = "available"
    if name == "cpp":
        state += f" ({native.ops.instruction_sets()[native.instruction_set]})"
    if faults:
        _print_row(name, f"{state}; FAILS")
    elif shares:
        _print_row(name, f"{state}; {len(shares)} cases match, at worst with {max(shares):.0%} of the allowed error")
    else:
        _print_row(name, f"{state}; not checked, since torch gives it none of the cases")
    for fault in faults:
        _print_row("", fault)
    return not faults


def _availability(require: Callable[[], None]) -> str:
    try:
        require()
    except UsageError as error:
        return f"not available: {error}"
    return "available"


def _print_row(name: str, fact: str) -> None:
    print(f"  {name:14} {fact}", flush=True)
