"""The rows of a run, and the writes that move it on."""

from tenuto.journal.runs.records import RunRecord, Snapshot

__all__ = ["RunRecord", "Snapshot"]
