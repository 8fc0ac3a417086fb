"""Debate: two speakers argue in turn, until a judge says that another round would add nothing.

TENUTO_MODEL=anthropic:claude-haiku-4-5 python examples/debate.py
"""

from tenuto import Agent, Ruling, Workflow

builder = Agent("builder", instructions="Argue for the rewrite in 80 words. Answer the objections.")
keeper = Agent("keeper", instructions="Argue against the rewrite in 80 words. Concede good points.")
judge = Agent("judge", instructions="Weigh the evidence, not the eloquence.", output=Ruling)

decision = Workflow("decision", input=str).debate(
    [builder, keeper], judge=judge, max_rounds=3, window=2
)

if __name__ == "__main__":
    run = decision.run_sync("Should four people rewrite a working billing system?", budget=1)
    for speech in run.output.transcript:
        print(f"{speech.speaker}, round {speech.round}: {speech.content}\n")
    print(f"Verdict: {run.output.verdict.conclusion}", f"${run.cost:.4f}", sep="\n\n")
