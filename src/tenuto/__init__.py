"""Multi-agent LLM systems under a hard budget, saved call by call."""
