"""The rows of a run, and the writes that move it on."""
