"""Tools: functions, sub-agents, approvals, and a model's calls to them."""
