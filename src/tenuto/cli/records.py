"""Runs as the JSON that `--json` prints."""

from dataclasses import fields
from typing import Any

from tenuto.runs.run import Run
from tenuto.runs.views import TreeNode


def run_record(run: Run[Any]) -> dict[str, Any]:
    root = run.snapshot.tree.get("")
    return {
        "id": run.id,
        "name": run.name,
        "status": run.status,
        "output": root.result if root and run.status == "completed" else None,
        "error": run.error,
        "cost": f"{run.cost:f}",
        "estimated_cost": f"{run.estimated_cost:f}",
        "usage": run.usage,
        "metadata": run.metadata,
        "created_at": run.created_at,
        "progress": run.progress,
        "limits_reached": run.limits_reached,
        "waits": run.waits,
        "answers": run.answers,
    }


def node_record(node: TreeNode) -> dict[str, Any]:
    shown = {field.name: getattr(node, field.name) for field in fields(node) if field.repr}
    del shown["children"]
    return {
        **shown,
        "cost": f"{node.cost:f}",
        "input": node.input,
        "output": node.output,
        "children": [node_record(child) for child in node.children],
    }
