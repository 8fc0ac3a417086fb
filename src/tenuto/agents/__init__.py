"""Agents: the loop, tools, delegation, output and conversations."""

from tenuto.agents import forecast as forecast  # Registers agents and tools with estimate().
