"""The public names of `tenuto.evals`."""

from tenuto.evals.evaluation import evaluate, evaluate_sync
from tenuto.evals.history import list_evals, list_evals_sync, load_eval, load_eval_sync
from tenuto.evals.report import EvalReport, ModelReport, Result
from tenuto.evals.routing import Routing
from tenuto.evals.scorers import Match
from tenuto.evals.verdicts import Check, Judge, Verdict

__all__ = [
    "Check",
    "EvalReport",
    "Judge",
    "Match",
    "ModelReport",
    "Result",
    "Routing",
    "Verdict",
    "evaluate",
    "evaluate_sync",
    "list_evals",
    "list_evals_sync",
    "load_eval",
    "load_eval_sync",
]
