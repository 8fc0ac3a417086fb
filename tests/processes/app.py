"""A web application that has already used its database and its provider when it is forked."""

import os

from tenuto import Agent, Budget

clerk = Agent("clerk", model="anthropic:claude-haiku-4-5", budget=Budget(5, name="site"))
clerk.run_sync("Warm up.", id="warm-up")


def application(environ, start_response):
    name = environ["PATH_INFO"].strip("/")
    run = clerk.run_sync(name, id=name)
    start_response("200 OK", [])
    return [f"{os.getpid()} {run.output}".encode()]
