"""What the workers of the chaos, takeover and waiting benchmarks serve."""

import os
import time
from datetime import timedelta
from pathlib import Path

from tenuto import Agent, Model, Step, Workflow


def pay(order: str) -> str:
    """Pay an order."""
    time.sleep(0.15)
    with Path(os.environ["SHOP_PAYMENTS"]).open("a") as payments:
        payments.write(f"{order}\n")
    time.sleep(0.15)
    return f"paid {order}"


def _agent(name: str, server: str, *tools) -> Agent:
    model = Model("openai-chat:gpt-4.1-mini", base_url=os.environ[server], api_key=str(os.getpid()))
    return Agent(
        name, instructions=name, description=name, model=model, tools=tools, max_tokens=200
    )


def _checkout(name: str, server: str) -> Workflow:
    """Six calls: two by a lead, two by the clerk that it delegates to, and two queued branches."""
    checks = [Step(_agent(each, server), "{{ input }}") for each in ("audit", "receipt")]
    return (
        Workflow(name, input=str)
        .step(_agent("lead", server, _agent("clerk", server, pay)))
        .parallel(*checks, queue="default")
        .step(lambda state: [state[each] for each in ("lead", "audit", "receipt")], name="file")
    )


checkout = _checkout("checkout", "SHOP_SERVER")
capped_checkout = _checkout("capped_checkout", "SHOP_CAPPED_SERVER")
audit = _agent("audit", "SHOP_SERVER")
audit_all = Workflow("audit_all", input=list[str]).map(audit, queue="default")
sign_off = Workflow("sign_off").await_human("approval", timeout=timedelta(days=30))
