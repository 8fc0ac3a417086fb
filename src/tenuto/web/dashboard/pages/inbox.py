"""Everything that waits, and what has been answered."""

from typing import cast, get_args

from starlette.requests import Request
from starlette.responses import Response

from tenuto.errors import InputError
from tenuto.journal.database import database
from tenuto.journal.queries import browsing
from tenuto.journal.queries.browsing import Tray
from tenuto.web.dashboard.forms import Card
from tenuto.web.dashboard.rendering import count_parameter, page, page_links, text_parameter

_PAGE_SIZE = 20


async def show(request: Request) -> Response:
    tray = cast(Tray, text_parameter(request, "tray") or "people")
    if tray not in get_args(Tray):
        raise InputError(f"The inbox has these trays: {', '.join(get_args(Tray))}.")
    db, offset = database(), count_parameter(request, "offset")
    waits, runs = await db.read(browsing.wait_page, tray, offset, _PAGE_SIZE + 1)
    return await page(
        request,
        "inbox.html",
        tray=tray,
        cards=[Card.of(wait, runs.get(wait.run_id)) for wait in waits[:_PAGE_SIZE]],
        automatic=await db.read(browsing.count_waits, "automatic"),
        **page_links(offset, _PAGE_SIZE, has_more=len(waits) > _PAGE_SIZE),
    )
