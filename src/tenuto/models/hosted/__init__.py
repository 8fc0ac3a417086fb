"""Models behind an HTTP API, through the model layer of Pydantic AI. Slow to import."""
