"""The devices that `plan` knows, and the text by which a user names or describes one."""

import math
from dataclasses import dataclass, fields, replace

from megatron.errors import UsageError

GIB = 2**30


@dataclass(frozen=True, kw_only=True)
class Device:
    """What one rank has. The rates are those that programs attain, not the maker's peaks.

    For the CPU, a figure of 0 is still to be measured.
    """

    name: str
    memory: float = 0  # GiB
    tflops: float = 0  # of matrix products, in half precision on a GPU and in the run's precision on a CPU
    attention_tflops: float = 0  # of a fused attention kernel
    fp32_tflops: float = 0  # of both, for a run in fp32 on a GPU
    bandwidth: float = 0  # GB/s of its memory
    link: float = 0  # GB/s to the ranks of the same machine, in one direction
    network: float = 0  # GB/s to other machines, in one direction
    host_link: float = 0  # GB/s between a GPU and host memory
    host_memory: float = 0  # GiB beside a GPU
    capability: float = 0  # CUDA's compute capability, which chooses the kernels
    cores: float = 0  # that the CPU ranks of a machine share

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"

    def __str__(self) -> str:
        """As --device takes it."""
        return ",".join([self.name, *(f"{name}={getattr(self, name):.4g}" for name in FIGURES if getattr(self, name))])


FIGURES = tuple(field.name for field in fields(Device) if field.name != "name")
_ONLY_FOR_GPUS = ("fp32_tflops", "host_link", "host_memory", "capability")

# docs/planning.md says where these figures come from.
_A100 = Device(
    name="a100",
    memory=79.2,
    tflops=240,
    attention_tflops=190,
    fp32_tflops=17,
    bandwidth=1700,
    link=230,
    network=22,
    host_link=12,
    host_memory=240,
    capability=8.0,
)
_H100 = Device(
    name="h100",
    memory=79.2,
    tflops=650,
    attention_tflops=500,
    fp32_tflops=48,
    bandwidth=3000,
    link=360,
    network=45,
    host_link=40,
    host_memory=240,
    capability=9.0,
)
DEVICES = {
    device.name: device
    for device in (
        Device(name="cpu", link=2, network=1),
        _A100,
        replace(_A100, name="a100-40gb", memory=39.4, bandwidth=1350, host_memory=120),
        _H100,
        replace(_H100, name="h200", memory=139.8, bandwidth=4200),
    )
}


def parse_device(text: str) -> Device:
    """`NAME`, `NAME,FIGURE=N,...`, or figures alone for a GPU that is otherwise like an A100."""
    words = [word.strip() for word in text.lower().split(",")]
    name = "" if "=" in words[0] else words.pop(0)
    figures = dict(map(_figure, words))
    if name not in (*DEVICES, "gpu") and (name or "memory" not in figures):
        raise UsageError(
            f"--device {text} is not known; use {', '.join(DEVICES)}, or describe a GPU with at least its memory in "
            "GiB, as in --device memory=48,tflops=150"
        )
    device = DEVICES.get(name) or replace(_A100, name="gpu")
    for figure in _ONLY_FOR_GPUS if device.is_cpu else ["cores"]:
        if figure in figures:
            raise UsageError(f"--device {device.name} has no use for {figure}; remove that figure")
    if figures.get("capability", 8) < 8:
        raise UsageError(f"--device has capability={figures['capability']:g}, but plan knows the kernels only from 8.0")
    if "tflops" in figures and not device.is_cpu:  # the other rates keep their proportion to it
        for rate in ("attention_tflops", "fp32_tflops"):
            figures.setdefault(rate, getattr(device, rate) * figures["tflops"] / device.tflops)
    return replace(device, **figures)  # type: ignore[arg-type]  # none of them is the name


def _figure(word: str) -> tuple[str, float]:
    name, _, text = word.partition("=")
    name = name.strip().replace("-", "_")
    if name not in FIGURES:
        raise UsageError(f"--device has no figure {name!r}; its figures are {', '.join(FIGURES)}")
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise UsageError(f"--device needs a positive number without a unit for {name}, not {text!r}; see --help")
    return name, value
