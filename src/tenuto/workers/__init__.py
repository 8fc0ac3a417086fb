"""Processes that take runs from queues, and take over from each other."""
