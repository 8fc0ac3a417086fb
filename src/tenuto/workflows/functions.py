"""Plain Python as a step."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass, replace
from typing import Any, get_origin

from pydantic import BaseModel, ValidationError

from tenuto.errors import ConfigError, InputError
from tenuto.runtime import signatures
from tenuto.runtime.context import Context
from tenuto.runtime.runnable import Runnable
from tenuto.runtime.scope import Scope
from tenuto.values import explain
from tenuto.workflows.fields import as_saved
from tenuto.workflows.state import State
from tenuto.workflows.templates import handed_on


class NoInput:
    """Stands for an input that the step was not given, so that its function gets the state."""


class Function(Runnable):
    """Runs at least once. Its return annotation is the type that later steps and replays see."""

    kind = "function"

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function = function
        self.name = name
        if (codec := signatures.return_codec(function)) is None:
            raise ConfigError(
                f"The result of {name!r} cannot be saved. Annotate it with a type that Pydantic "
                "can validate and that is defined at the top level of its module."
            )
        self.output_codec = codec
        self._state = signatures.parameter_for(function, State, "state")
        self._context = signatures.context_parameter(function)
        others = [
            parameter
            for parameter in inspect.signature(function).parameters.values()
            if parameter.name not in (self._state, self._context)
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        if any(parameter.default is parameter.empty for parameter in others[1:]):
            raise ConfigError(f"The step {name!r} may take the state, a Context and one input.")
        self._value = others[0] if others else None
        self._value_codec = signatures.codec_for(function, others[0].annotation) if others else None

    def accept(self, input: Any) -> Any:
        return None if input is NoInput else super().accept(input)

    async def execute(self, scope: Scope, input: Any) -> Any:
        await scope.walk.start()
        return self.storable_output(await self._call(scope, input))

    async def _call(self, scope: Scope, input: Any) -> Any:
        if scope.tree.children(scope.path):  # Its saved calls belong to the input that it had then.
            input = _input_of(scope.node.given, input)
        context: Context = Context(scope)
        state = replace(scope.state, context=context)
        named = {name: v for name, v in ((self._state, state), (self._context, context)) if name}
        if self._value is None or (
            input is NoInput and self._value.default is not inspect.Parameter.empty
        ):
            return await scope.call(self.function, **named)
        value = self._argument(self._value, state, input)
        if self._value.kind is inspect.Parameter.POSITIONAL_ONLY:
            return await scope.call(self.function, value, **named)
        return await scope.call(self.function, **{self._value.name: value}, **named)

    def _argument(self, parameter: inspect.Parameter, state: State, input: Any) -> Any:
        """With no prompt, a typed parameter gets the previous output, and an untyped the state."""
        if input is NoInput and parameter.annotation is parameter.empty and self._state is None:
            return state
        value = state.previous if input is NoInput else input
        codec = self._value_codec
        if codec is None or codec.annotation is Any:
            return value
        # Validating it again would convert it twice, or lose the types of an evaluation's drafts.
        is_record = is_dataclass(value) or isinstance(value, BaseModel)
        if is_record and type(value) in (codec.annotation, get_origin(codec.annotation)):
            return value
        try:
            return codec.load(codec.dump(value))
        except ValidationError:
            pass  # It may be the draft that is wanted, and not the whole evaluation.
        try:
            return codec.load(codec.dump(handed_on(value)))
        except ValidationError as error:
            raise InputError(f"The input does not fit {self.name!r}: {explain(error)}.") from None


def _input_of(saved: Any, fresh: Any) -> Any:
    if saved is None:
        return None if fresh is None else NoInput
    return saved if fresh is NoInput else as_saved(saved, fresh)
