"""The worst case of a search by an agent."""

from tenuto.knowledge.retrieval import MAX_QUERY_CHARACTERS
from tenuto.knowledge.tool import SearchTool
from tenuto.runtime.forecasting import Cost, Forecast, Outlook, forecast
from tenuto.runtime.sightings import cost_of_code

_LARGEST_QUERY = "\U0010ffff" * MAX_QUERY_CHARACTERS
_SOURCE_TOKENS = 100


@forecast.register(SearchTool)
def _search(tool: SearchTool, tokens: int, outlook: Outlook) -> Forecast:
    cost, embedder = Cost(), tool.base.embedder
    if embedder.is_metered:
        hold = embedder.worst_case([_LARGEST_QUERY], "query")
        cost = Cost(1, hold, hold) * (1 + embedder.retries if outlook.retries else 1)
    if callable(tool.where):
        cost += cost_of_code(f"The filter of {tool.name!r}", outlook, tool.where)
    # The agent's model may count a chunk as more tokens than the embedder does.
    found = tool.cutoff.limit * (2 * tool.base.chunk_tokens + _SOURCE_TOKENS)
    return Forecast(cost, max(found, outlook.result_tokens))
