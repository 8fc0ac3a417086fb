"""Documents, their chunks and their vectors."""
