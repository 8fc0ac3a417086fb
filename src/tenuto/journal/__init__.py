"""Tables, migrations and queries: the only SQL.

Functions that take a `Connection` run inside `Database.read` or `Database.write`. A write is
repeated after a lost connection, so each must be safe to apply twice. Locks are taken in one
order: the root run, then budgets by key, then blobs by hash.
"""
