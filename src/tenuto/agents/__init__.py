"""Agents: the loop, tools, delegation, output and conversations."""
