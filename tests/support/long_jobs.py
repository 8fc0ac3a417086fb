"""Agents on scripted models that run into a window or a budget."""

from itertools import count

from tenuto import Agent, Price
from tenuto.testing import FakeModel, call, say

SUMMARY = "<b>Eight</b> pages were read."


def read() -> str:
    """Read the next page."""
    return "page " * 300


def reader(*, notes: int, name="reader"):
    """Reads more than its window takes. Long notes cannot be cleared, and need a summary."""
    turns = count(1)

    def reply(request):
        if request.is_summary:
            return SUMMARY
        return say("note " * notes, call(read)) if next(turns) < 12 else "Done."

    model = FakeModel(reply, context_window=4000, price=Price(input=1, output=1))
    return Agent(name, model=model, tools=[read], max_steps=None, max_tokens=500)


def writer(name="writer", words=1, **options):
    """Holds $0.10 for a call, and can do with $0.0256. A word costs $0.000125."""
    model = FakeModel(lambda _: "word " * words, price=Price(input=0, output=100))
    return Agent(name, model=model, max_tokens=1000, **options)
