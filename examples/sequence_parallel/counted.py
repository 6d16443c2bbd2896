"""pretrain_gpt.py, which at its end also prints how many bytes this rank's attention has sent to other ranks.

Ulysses and context parallelism send everything through one function. It is not called from a compiled layer.
"""

import sys
from collections.abc import Sequence

from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group  # torch has no public way from a name to a group

from megatron import cli
from megatron.parallel import functional


def main() -> None:
    if "--compile" in sys.argv:
        sys.exit("error: the bytes that a compiled layer sends cannot be counted; leave --compile out")
    all_to_all, total = functional.all_to_all, 0

    def counted(tensor: Tensor, group: str, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        nonlocal total
        rows = sum(sent) - sent[_resolve_process_group(group).rank()]  # type: ignore[arg-type]
        total += rows * tensor.nbytes // max(1, len(tensor))
        return all_to_all(tensor, group, sent, received)

    functional.all_to_all = counted
    cli.run("pretrain")
    print(f"> attention sent {total} bytes", flush=True)


if __name__ == "__main__":
    main()
