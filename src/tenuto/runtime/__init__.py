"""Walks a run against its journal: scopes, waits, leases and the metered call."""
