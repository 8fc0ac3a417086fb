"""Runs, waits, spending and evals as web pages."""

from tenuto.web.dashboard.app import dashboard_app

__all__ = ["dashboard_app"]
