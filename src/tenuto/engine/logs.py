"""DBOS's log, as part of Tenuto's."""

import logging

from tenuto.redaction import redact

_dbos = logging.getLogger("dbos")
_HARMLESS = "Could not connect to postgres database to verify existence"
"""Hosted servers keep users out of the maintenance database, which Tenuto does not need."""


class _Forwarder(logging.Handler):
    """Keeps first lines only: in an outage, each of DBOS's threads prints SQL and a traceback."""

    def emit(self, record: logging.LogRecord) -> None:
        parts = [record.getMessage(), *([str(record.exc_info[1])] if record.exc_info else [])]
        summary = " ".join(part.partition("\n")[0] for part in parts)
        logging.getLogger("tenuto.engine").log(record.levelno, "%s", redact(summary))


_forwarder = _Forwarder()


def quieten() -> None:
    _dbos.addFilter(_is_news)


def forward() -> None:
    """Without a handler, DBOS installs one that writes past the application's logging."""
    if not _dbos.handlers:
        _dbos.addHandler(_forwarder)
        _dbos.propagate = False


def _is_news(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(_HARMLESS)
