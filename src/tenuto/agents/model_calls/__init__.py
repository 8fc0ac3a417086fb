"""An agent's calls to its models: what is stored of each request, and what is held for it."""

from tenuto.agents.model_calls.calls import OUTPUT_FLOOR, ModelCalls, Overflowed

__all__ = ["OUTPUT_FLOOR", "ModelCalls", "Overflowed"]
