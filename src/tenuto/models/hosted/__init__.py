"""Models behind an HTTP API, through Pydantic AI's model classes. Slow to import."""
