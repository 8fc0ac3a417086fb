"""One request to a hosted model."""

import asyncio
from collections.abc import Mapping
from typing import Any, cast

from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.messages import InstructionPart, ModelResponse
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from tenuto.messages import OUTPUT_TOOL, Reply, Request, ToolSpec
from tenuto.models.backend import OnDelta
from tenuto.models.hosted.dialect import open_dialect
from tenuto.models.hosted.failures import classify
from tenuto.models.hosted.history import History
from tenuto.models.hosted.http import attempt
from tenuto.models.hosted.reading import forward, read_reply
from tenuto.models.memo import per_object
from tenuto.pricing.bounds import preamble_tokens
from tenuto.values import clean_text

_COUNT_TIMEOUT = 30
_SDK_TIMEOUT = 600


class Unfinished(Exception):
    """The reply stopped short, though nothing raised."""


class HostedBackend:
    def __init__(self, name: str, url: str, key: str | None, options: Mapping[str, Any]) -> None:
        self._name = name
        self._dialect = open_dialect(name, url, key, options)
        self._model = self._dialect.model
        self._history = History(name, self._model.model_name, self._model.system)
        self._settings = {"framing_announcement": "never", **options, **self._dialect.settings}

    async def send(self, request: Request, on_delta: OnDelta | None) -> Reply:
        async with attempt() as wire:
            try:
                async with asyncio.timeout(request.timeout):
                    response = await self._exchange(request, on_delta)
                native: dict[str, Any] = {"model": self._name}
                if response.model_name and response.model_name != self._model.model_name:
                    native["served_by"] = clean_text(response.model_name)
                if self._dialect.is_regional(wire.body):
                    native["regional"] = True
                return read_reply(response, native)
            except Exception as error:
                failure = classify(error, wire, self._name, request.timeout)
        # Raised out here so that it is not chained to an error that may quote the key.
        raise failure

    async def count(self, request: Request) -> int | None:
        if self._dialect.counts is None:
            return None
        try:
            async with attempt(), asyncio.timeout(min(request.timeout, _COUNT_TIMEOUT)):
                usage = await self._model.count_tokens(
                    self._history.convert(request.messages),
                    self._settings_for(request),
                    self._parameters(request),
                )
        except Exception:
            return None
        if usage.input_tokens and self._dialect.counts == "messages":
            return usage.input_tokens + preamble_tokens(request)
        return usage.input_tokens

    async def _exchange(self, request: Request, on_delta: OnDelta | None) -> ModelResponse:
        messages = self._history.convert(request.messages)
        arguments: dict[str, Any] = {
            "model_settings": self._settings_for(request),
            "model_request_parameters": self._parameters(request),
            "instrument": False,
        }
        if on_delta is None:
            response = await model_request(self._model, messages, **arguments)
        else:
            async with model_request_stream(self._model, messages, **arguments) as stream:
                async for event in stream:
                    forward(event, on_delta)
                response = stream.get()
        reason = response.finish_reason or (response.provider_details or {}).get("finish_reason")
        if response.state != "complete" or (on_delta is not None and not reason):
            raise Unfinished("the stream ended before the reply did")
        if response.finish_reason == "error":
            detail = (response.provider_details or {}).get("finish_reason", "an error")
            raise Unfinished(f"the model stopped with {detail}")
        return response

    def _settings_for(self, request: Request) -> ModelSettings:
        settings = {
            **self._settings,
            "max_tokens": request.max_tokens,
            # Some providers are told this figure, and Gemini refuses a short one.
            "timeout": max(request.timeout, _SDK_TIMEOUT),
        }
        if request.cache and self._model.profile.get("supports_cache"):
            settings["cache"] = True
        if request.tools and not request.allow_tools and self._dialect.obeys_tool_choice:
            settings["tool_choice"] = "none"
        return cast(ModelSettings, settings)

    def _parameters(self, request: Request) -> ModelRequestParameters:
        listed = request.allow_tools or self._dialect.obeys_tool_choice
        tools = [_definition(tool) for tool in request.tools] if listed else []
        instructions = clean_text(request.instructions)
        parameters = ModelRequestParameters(
            function_tools=tools,
            instruction_parts=[InstructionPart(instructions)] if instructions.strip() else [],
        )
        if request.output is not None:
            # Where the output tool cannot be forced, a schema on the text is the only constraint.
            constrain_text = not self._dialect.obeys_tool_choice and not tools
            parameters.output_mode = "native" if constrain_text else "auto"
            parameters.allow_text_output = constrain_text
            parameters.output_object = OutputObjectDefinition(request.output, name=OUTPUT_TOOL)
            parameters.output_tools = [
                ToolDefinition(
                    name=OUTPUT_TOOL,
                    description="Give the final answer.",
                    parameters_json_schema=request.output,
                    kind="output",
                )
            ]
        return parameters


@per_object
def _definition(tool: ToolSpec) -> ToolDefinition:
    return ToolDefinition(
        name=tool.name,
        description=clean_text(tool.description),
        parameters_json_schema=tool.parameters,
    )
