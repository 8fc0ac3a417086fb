"""A classifier to score: five of the intents in BANKING77.

TENUTO_MODEL=anthropic:claude-haiku-4-5 python examples/classify_tickets.py
tenuto eval examples/classify_tickets.py:classifier tickets.csv --input text --expected category
"""

from typing import Literal

from tenuto import Agent

Intent = Literal[
    "card_arrival",
    "change_pin",
    "lost_or_stolen_card",
    "request_refund",
    "transaction_charged_twice",
]

classifier = Agent(
    "classifier",
    instructions="Give the intent of this message from a bank's customer.",
    output=Intent,
    max_tokens=64,
)

if __name__ == "__main__":
    print(classifier.run_sync("I can't find my card anywhere.", budget=0.05).output)
