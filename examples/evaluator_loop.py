"""Evaluator loop: a poet revises until a critic approves, three drafts at most.

TENUTO_MODEL=anthropic:claude-haiku-4-5 python examples/evaluator_loop.py
"""

from tenuto import Agent, Review, Workflow

poet = Agent("poet", instructions="Write one limerick, and nothing else.")
critic = Agent(
    "critic",
    instructions="Approve a limerick only if it scans, rhymes AABBA and ends on a surprise.",
    output=Review,
)

limerick = Workflow("limerick", input=str).evaluate(
    poet, "A limerick about {{ input }}", evaluator=critic, max_iterations=3
)

if __name__ == "__main__":
    run = limerick.run_sync("an off-by-one error", budget=0.50)
    for number, attempt in enumerate(run.output.attempts, 1):
        print(f"Draft {number} scored {attempt.review.score}: {attempt.review.feedback}\n")
    print(run.output.draft, f"${run.cost:.4f}", sep="\n\n")
