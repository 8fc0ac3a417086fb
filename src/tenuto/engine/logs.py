"""DBOS's log, as part of Tenuto's."""

import logging

from tenuto.redaction import redact

_dbos = logging.getLogger("dbos")
_HARMLESS = "Could not connect to postgres database to verify existence"
"""Hosted servers keep users out of the maintenance database, which Tenuto does not need."""


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logging.getLogger("tenuto.engine").log(record.levelno, "%s", self.format(record))


_forwarder = _Forwarder()


def keep_clean() -> None:
    _dbos.addFilter(_clean)


def forward() -> None:
    """Without a handler, DBOS installs one that writes past the application's logging."""
    if not _dbos.handlers:
        _dbos.addHandler(_forwarder)
        _dbos.propagate = False


def _clean(record: logging.LogRecord) -> bool:
    text = logging.Formatter().format(record)
    record.msg, record.args, record.exc_info, record.exc_text = redact(text), (), None, None
    return not text.startswith(_HARMLESS)
