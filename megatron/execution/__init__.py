"""When a layer is computed: plainly, recomputed, compiled, in chunks (FPDT), or as a decode step."""
