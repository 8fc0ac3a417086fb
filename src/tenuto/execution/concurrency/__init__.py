"""Keeps a run's budget and journal in force across threads, pools and processes."""
