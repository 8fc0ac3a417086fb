"""A model: its name, its price and the way to reach it."""

import asyncio
from collections.abc import Mapping
from typing import Any

from tenuto import forks
from tenuto.checks import check_count, check_type
from tenuto.errors import ConfigError
from tenuto.messages import Reply, Request
from tenuto.models import catalog
from tenuto.models.backend import Answer, Backend, CallFailed, OnDelta
from tenuto.models.memo import per_object
from tenuto.models.options import check_options
from tenuto.models.providers import COMPATIBLE, LOCAL, PROVIDERS, checked_url, split_name
from tenuto.models.replies import sanitize
from tenuto.pricing.bounds import Anchor, input_bound, tool_tokens, with_margin
from tenuto.pricing.prices import FREE, Price, Tariff
from tenuto.redaction import keep_secret, redact

_PRICE_EXAMPLE = "price=Price(input=..., output=...)"
_tool_tokens = per_object(tool_tokens)


class Model:
    """A model named `provider:name`, or any OpenAI-compatible server given by `base_url`.

    One object can serve any number of agents, threads and event loops.
    """

    backend: Backend
    """Set by `prepare`."""

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        price: Price | None = None,
        context_window: int | None = None,
        options: Mapping[str, Any] | None = None,
        retries: int = 2,
        max_concurrent: int | None = None,
        per_minute: int | None = None,
    ) -> None:
        if not isinstance(name, str) or not split_name(name)[1].strip():
            raise ConfigError(f'A model needs a name like "openai:gpt-5.5", not {name!r}.')
        check_type(api_key, str | None, "Model(api_key=)", "a string")
        check_type(price, Price | None, "Model(price=)", "Price(input=..., output=...)")
        check_type(options, Mapping | None, "Model(options=)", "a dict")
        check_count(retries, "Model(retries=)", least=0)
        for what, limit in (
            ("context_window", context_window),
            ("max_concurrent", max_concurrent),
            ("per_minute", per_minute),
        ):
            if limit is not None:
                check_count(limit, f"Model({what}=)")
        keep_secret(api_key)

        self.name = name
        self.base_url = None if base_url is None else checked_url(base_url, "Model(base_url=)")
        self.price = price
        self.context_window = context_window
        self.options = dict(options or {})
        self.retries = retries
        self.max_concurrent = max_concurrent
        self.per_minute = per_minute
        self.ready = False
        self._api_key = api_key
        self._provider, self._provider_name = split_name(name)
        self._own_tariff = price and catalog.own_tariff(self._provider.vendor, price)
        self._environment = self._provider.environment()
        self._preparing = forks.Lock()
        if self._provider is not LOCAL:  # Its backend has options of its own.
            check_options(self.options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def prepare(self) -> None:
        """Check the price and the key, and do the slow imports. Blocks, and may be repeated."""
        with self._preparing:
            if not self.ready:
                self._tariff()
                self._window()
                self._environment = self._provider.environment()
                self.backend = self.connect()
                self.ready = True

    def connect(self) -> Backend:
        """Build whatever answers for this model. A subclass may return its own."""
        if self._provider is LOCAL:
            from tenuto.models.local import LocalBackend

            return LocalBackend(self._provider_name, self.options)
        url = self._provider.find_url(self.base_url)
        if url is None:
            raise self._unknown_provider()
        key = self._provider.find_key(self._api_key, self.name)

        from tenuto.models.hosted.backend import HostedBackend

        return HostedBackend(self.name, url, key, self.options)

    def worst_case(self, input_tokens: int, max_tokens: int, *, cache: bool = True) -> int:
        """The most that a call of this size can cost, in nano-dollars. Needs no key."""
        return self._tariff().worst_case(input_tokens, max_tokens, cache=cache)

    def bound(self, request: Request, anchor: Anchor | None = None) -> int:
        """The most input tokens that this request can be billed for."""
        tokens = input_bound(
            request, anchor, image_tokens=self._provider.image_tokens, tool_size=_tool_tokens
        )
        # A request that overflows the window is rejected, not billed.
        return min(tokens, self._window() or tokens)

    async def count(self, request: Request) -> int | None:
        """A bound from the provider's own counter, or None where there is none or it fails."""
        await self._become_ready()
        counter = getattr(self.backend, "count", None)
        counted = await counter(request) if counter else None
        return with_margin(counted) if counted else None

    async def send(self, request: Request, on_delta: OnDelta | None = None) -> Answer:
        """Make exactly one attempt, streamed if `on_delta` is given. Raises `CallFailed`."""
        await self._become_ready()
        try:
            reply = sanitize(await self.backend.send(request, on_delta), request.messages)
        except CallFailed as failure:
            failure.args = (redact(str(failure)),)
            raise
        return Answer(reply, self._cost(reply))

    async def _become_ready(self) -> None:
        if not self.ready:
            await asyncio.to_thread(self.prepare)

    def _cost(self, reply: Reply) -> int | None:
        tariff, native = self._tariff(), reply.native or {}
        if reply.usage is None:
            return 0 if tariff.is_free else None
        if self.price is None and self._provider.vendor and "served_by" in native:
            listing = catalog.look_up(self._provider.vendor, native["served_by"])
            tariff = listing.tariff if listing else tariff
        return tariff.cost(reply.usage, regional=native.get("regional", False))

    def _listing(self) -> catalog.Listing | None:
        vendor = self._provider.vendor
        return catalog.look_up(vendor, self._provider_name) if vendor else None

    def _window(self) -> int | None:
        if self.context_window is None and (listing := self._listing()):
            return listing.context_window
        return self.context_window

    def _tariff(self) -> Tariff:
        if self._own_tariff:
            return self._own_tariff
        if self._provider.is_free:
            return FREE
        if listing := self._listing():
            return listing.tariff
        if self._provider is COMPATIBLE and self.base_url is None:
            raise self._unknown_provider()
        address = "base_url=..., " if self.base_url else ""
        raise ConfigError(
            f"No price is known for {self.name}, so no budget could hold it. Check the name, or "
            f'give dollars per million tokens: Model("{self.name}", {address}{_PRICE_EXAMPLE}).'
        )

    def _unknown_provider(self) -> ConfigError:
        prefixes = ", ".join(f"{prefix}:" for prefix in PROVIDERS)
        return ConfigError(
            f"The model {self.name!r} names no known provider. Start it with one of {prefixes} "
            "or, for an OpenAI-compatible server, use "
            f'Model("{self.name}", base_url=..., {_PRICE_EXAMPLE}).'
        )


_shared: dict[str, Model] = {}
_sharing = forks.Lock()


def as_model(value: str | Model) -> Model:
    """All who name a model share one object, until its address or key variable changes."""
    if isinstance(value, Model):
        return value
    if not isinstance(value, str):
        raise ConfigError(f"A model is a name or a Model, not {type(value).__name__}.")
    with _sharing:
        model = _shared.get(value)
        if model is None or model._environment != model._provider.environment():
            model = _shared[value] = Model(value)
        return model
