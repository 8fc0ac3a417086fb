"""The worst case of a search by an agent."""

from tenuto.estimates.references import cost_of_code
from tenuto.estimates.worst_case import Cost, Estimator, WorstCase, forecast
from tenuto.knowledge.retrieval import MAX_QUERY_CHARACTERS
from tenuto.knowledge.tool import SearchTool

_LARGEST_QUERY = "\U0010ffff" * MAX_QUERY_CHARACTERS
_SOURCE_TOKENS = 100


@forecast.register(SearchTool)
def _search(tool: SearchTool, tokens: int, estimator: Estimator) -> WorstCase:
    cost, embedder = Cost(), tool.base.embedder
    if embedder.is_metered:
        hold = embedder.worst_case([_LARGEST_QUERY], "query")
        cost = Cost(1, hold, hold) * (1 + embedder.retries if estimator.retries else 1)
    if callable(tool.where):
        cost += cost_of_code(f"The filter of {tool.name!r}", estimator, tool.where)
    # The agent's model may count a chunk as more tokens than the embedder does.
    found = tool.cutoff.limit * (2 * tool.base.chunk_tokens + _SOURCE_TOKENS)
    return WorstCase(cost, max(found, estimator.result_tokens))
