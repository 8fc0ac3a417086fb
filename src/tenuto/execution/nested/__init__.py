"""Calls to agents, workflows and tools that plain Python makes inside a node."""
