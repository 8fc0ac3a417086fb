"""Parallel review: three reviewers read the same code at once, and a fourth sums up.

TENUTO_MODEL=anthropic:claude-haiku-4-5 python examples/parallel_review.py
"""

from tenuto import Agent, Workflow

CODE = """
def total_owed(db, names):
    t = 0.0
    for n in names:
        t += db.execute(f"SELECT owed FROM customers WHERE name = '{n}'").fetchone()[0]
    return t
"""

security = Agent("security", instructions="Review this code for security alone. Be brief.")
speed = Agent("speed", instructions="Review this code for performance alone. Be brief.")
clarity = Agent("clarity", instructions="Review this code for readability alone. Be brief.")
lead = Agent("lead", instructions="Merge the reviews into one list, worst problem first.")

review = (
    Workflow("code_review", input=str)
    .parallel(security, speed, clarity, name="reviews")
    .step(lead, "The code:\n{{ input }}\nThe reviews:\n{{ outputs.reviews }}")
)

if __name__ == "__main__":
    run = review.run_sync(CODE, budget=0.50)
    print(run.output, f"${run.cost:.4f}", sep="\n\n")
