import threading

import httpx2
from rich.console import Console

from tenuto import Context, Worker, Workflow
from tenuto.cli.render.progress import Display
from tenuto.web import dashboard_app
from tests.support.processes import until
from tests.support.web import serving_app


async def test_the_command_line_shows_the_latest_report_as_text(capsys):
    def read(ctx: Context) -> None:
        ctx.report("[bold]one\x1b[2J")
        ctx.report("[bold]two\n\x1b[2J")

    display, screen = Display("flow"), Console(record=True, width=100)
    async with Workflow("flow").step(read).stream() as events:
        async for event in events:
            display.add(event)
            if event.type == "tool_progress":
                screen.print(display)

    assert "  read: [bold]one\\x1b[2J\n" in capsys.readouterr().err
    assert " · [bold]two \\x1b[2J\n" in screen.export_text()


async def test_the_dashboard_shows_a_queued_runs_latest_report_until_it_ends():
    was_seen = threading.Event()

    def read(ctx: Context) -> bool:
        ctx.report("Opening")
        ctx.report("<b>40</b> of 90")
        return was_seen.wait(60)

    async def is_shown():
        page = (await http.get(f"{url}/run", params={"id": run.id})).raise_for_status()
        return "&lt;b&gt;40&lt;/b&gt; of 90" in page.text

    flow = Workflow("flow").step(read)
    app = dashboard_app(authenticate=lambda _: "ana")
    async with Worker([flow]), serving_app(app) as url, httpx2.AsyncClient(timeout=60) as http:
        run = await flow.start()
        try:
            await until(is_shown)
        finally:
            was_seen.set()
        await run.join()
        assert not await is_shown()
