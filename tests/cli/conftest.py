import pytest

from tests.support import cli


@pytest.fixture
def tenuto():
    return cli.tenuto
