"""Limits, prices and bounds, as pure arithmetic."""
