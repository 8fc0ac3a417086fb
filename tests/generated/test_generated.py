"""The first few seeds. `python -m tests.generated --programs 2000` runs many more."""

import subprocess
import sys

from tests.generated.programs import Program
from tests.support.processes import ROOT

PROGRAMS = 30


def run_programs(*options: object) -> str:
    command = [sys.executable, "-m", "tests.generated", *map(str, options)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def features_of(programs: int) -> set[str]:
    return {feature for seed in range(programs) for feature in Program(seed).features}


def test_random_programs_keep_the_promises_on_sqlite():
    totals = run_programs("--programs", PROGRAMS, "--postgres", 0)
    for trouble in "crash", "retry", "budget stop", "wait":
        assert trouble in totals


def test_random_programs_keep_the_promises_on_postgres(postgres_binaries):
    run_programs("--seed", PROGRAMS, "--programs", 4, "--postgres", 1, "--jobs", 2)


def test_the_first_few_seeds_use_every_feature():
    assert features_of(PROGRAMS) == features_of(1000)
