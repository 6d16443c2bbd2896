"""Serves calls of `Mesh.split` and `Mesh.join` that give no `config=`. Lockstep's own code always gives it."""

from megatron.errors import UsageError


class ImplicitChunkSize:
    """FPDT cuts a sequence in its own way, so such a call follows the models that were built on the mesh.

    Where those do not settle the cut, it is an error and never a guess.
    """

    def __init__(self) -> None:
        self._chunk_sizes: set[int | None] = set()
        self._was_used_without_model = False

    def add_model(self, chunk_size: int | None) -> None:
        if chunk_size and self._was_used_without_model:
            raise UsageError("mesh.split ran before this FPDT model was built; build the model first, or pass config=")
        self._chunk_sizes.add(chunk_size)

    def get(self) -> int | None:
        if len(self._chunk_sizes) > 1:
            raise UsageError("the models on this mesh cut the sequence differently; give split and join config=")
        if not self._chunk_sizes:
            self._was_used_without_model = True
            return None
        (chunk_size,) = self._chunk_sizes
        return chunk_size
