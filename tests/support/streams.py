"""Reading streams in tests."""


async def collect(stream):
    async with stream as events:
        return [event async for event in events]


def partials(events, path=None):
    return [e.value for e in events if e.type == "partial_output" and path in (None, e.path)]


def reports(events):
    return [(e.path, e.text) for e in events if e.type == "tool_progress"]
