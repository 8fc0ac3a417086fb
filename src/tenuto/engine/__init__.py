"""Queues, timers and schedules, on DBOS, which no other package imports.

What is queued is a segment: one walk of a run, until it ends or waits.
"""
