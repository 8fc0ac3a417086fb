"""The only sender of requests to models."""
