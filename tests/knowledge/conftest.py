import os

import pytest

from tenuto.knowledge import KnowledgeBase
from tenuto.testing import FakeEmbedder


@pytest.fixture(autouse=True)
def _pgvector(request, tenuto_database_url):
    if tenuto_database_url.startswith("postgres"):
        available = "SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"
        if not request.getfixturevalue("postgres").execute(available):
            stop = pytest.fail if os.environ.get("TENUTO_REQUIRE_POSTGRES") == "1" else pytest.skip
            stop("This PostgreSQL lacks pgvector. Set TENUTO_TEST_POSTGRES_BIN to one that has it.")


@pytest.fixture
def kb():
    return KnowledgeBase("docs", embedder=FakeEmbedder())
