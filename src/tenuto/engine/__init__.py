"""Queueing and workers, on DBOS. It is handed what to run."""
