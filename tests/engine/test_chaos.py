import subprocess
import sys

import pytest

from tests.support.workers import ROOT


@pytest.mark.sqlite_only  # It starts a PostgreSQL of its own, to crash.
@pytest.mark.timeout(600)
@pytest.mark.usefixtures("postgres_binaries")
def test_a_short_chaos_campaign_breaks_no_promise():
    command = [sys.executable, "-m", "benchmarks.chaos", "--runs", "16", "--kills", "2", "--logs"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Plain runs: {'completed': 16}" in result.stdout
