"""The names that `tenuto` exports."""

from tenuto import budgets, conversations, events, runs
from tenuto.agents.agent import Agent
from tenuto.agents.delegation import Delegate
from tenuto.agents.middleware import Middleware, ToolInput
from tenuto.agents.tools import Tool, tool
from tenuto.budget.limits import Budget
from tenuto.budget.prices import Price
from tenuto.errors import (
    AnswerRefused,
    BudgetExceeded,
    ConfigError,
    DatabaseError,
    DefinitionChanged,
    InputError,
    RunError,
    RunFailed,
    RunNotFound,
    TenutoError,
    ToolError,
)
from tenuto.journal.feed import Notice
from tenuto.messages import Attachment, Citation
from tenuto.models.model import Model
from tenuto.runtime.cleanup import prune, prune_sync
from tenuto.runtime.context import Context
from tenuto.runtime.estimates import Estimate
from tenuto.runtime.run import NotContinued, Run
from tenuto.runtime.views import Wait
from tenuto.runtime.worker import Worker
from tenuto.settings import configure
from tenuto.usage import Usage
from tenuto.workflows.debate import DebateResult, Ruling
from tenuto.workflows.evaluate import Evaluation, Review
from tenuto.workflows.fan_out import Failed
from tenuto.workflows.state import State
from tenuto.workflows.step import Step
from tenuto.workflows.workflow import Workflow

__all__ = [
    "Agent",
    "AnswerRefused",
    "Attachment",
    "Budget",
    "BudgetExceeded",
    "Citation",
    "ConfigError",
    "Context",
    "DatabaseError",
    "DebateResult",
    "DefinitionChanged",
    "Delegate",
    "Estimate",
    "Evaluation",
    "Failed",
    "InputError",
    "Middleware",
    "Model",
    "NotContinued",
    "Notice",
    "Price",
    "Review",
    "Ruling",
    "Run",
    "RunError",
    "RunFailed",
    "RunNotFound",
    "State",
    "Step",
    "TenutoError",
    "Tool",
    "ToolError",
    "ToolInput",
    "Usage",
    "Wait",
    "Worker",
    "Workflow",
    "budgets",
    "configure",
    "conversations",
    "events",
    "prune",
    "prune_sync",
    "runs",
    "tool",
]
