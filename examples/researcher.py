"""A researcher that pays for searches, keeps notes, and answers before its money is gone.

TENUTO_MODEL=anthropic:claude-haiku-4-5 python examples/researcher.py
"""

from tenuto import Agent, Budget, Context, tool

PAGES = {
    "terms/tenuto": "Tenuto is Italian for 'held'. The note gets its full length.",
    "terms/fermata": "A fermata holds a note beyond its length, for as long as the player likes.",
    "terms/staccato": "Staccato shortens a note, and is written as a dot. Tenuto is a short line.",
}


@tool(price=0.01, timeout=30, read_only=True)
def search(query: str) -> dict[str, str]:
    """Search for pages, by keywords. Each search costs money."""
    words = query.lower().split()  # A paid search API would be called here.
    return {url: text for url, text in PAGES.items() if any(w in text.lower() for w in words)}


@tool(idempotent=True)
def take_note(ctx: Context, fact: str, url: str) -> str:
    """Keep a fact that the answer will rest on, with the page that it is from."""
    ctx.store.setdefault("notes", []).append(f"{fact} ({url})")
    return "Noted."


researcher = Agent(
    "researcher",
    instructions="Research the question. Note each useful fact, and answer from your notes.",
    tools=[search, take_note],
    first_tool=search,
    max_steps=None,
    max_tokens=1024,
)

if __name__ == "__main__":
    question = "How does a tenuto differ from a fermata?"
    run = researcher.run_sync(question, budget=Budget(0.08, when_spent="answer"))
    print(run.output, *run.store_sync().get("notes", []), sep="\n- ")
    ending = "The money ran low." if run.limits_reached else "It finished by itself."
    print(f"{ending} Models and searches cost ${run.cost:.4f}.")
