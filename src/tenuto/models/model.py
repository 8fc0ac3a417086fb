"""`Model`: a chat model's name, price and limits, and the way to reach it."""

import asyncio
import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from tenuto import forks
from tenuto.checks import check_count, check_limit, check_type
from tenuto.errors import ConfigError
from tenuto.messages import Attachment, Reply, Request
from tenuto.models import catalog
from tenuto.models.backend import (
    Answer,
    Backend,
    CallFailed,
    Destination,
    OnDelta,
    per_object,
    sanitize,
)
from tenuto.models.documents import count_pages
from tenuto.models.options import as_settings, check_options
from tenuto.models.providers import LOCAL, PROVIDERS, split_name
from tenuto.models.providers.anthropic import ANTHROPIC, is_claude
from tenuto.models.providers.base import Endpoint
from tenuto.models.providers.compatible import COMPATIBLE
from tenuto.pricing import Price, Tariff
from tenuto.pricing.bounds import (
    IMAGE_TOKENS,
    LARGEST_WINDOW,
    PAGE_TOKENS,
    Anchor,
    citation_tokens,
    input_bound,
    tool_tokens,
    with_margin,
)
from tenuto.pricing.prices import FREE, reconcile_cost
from tenuto.redaction import keep_secret, keep_url_secrets, redact

_PRICE_EXAMPLE = "price=Price(input=..., output=...)"
_tool_tokens = per_object(tool_tokens)


class ModelBase:
    """What `Model` and `Embedder` share: a name, an address, a key, a price and limits."""

    _kind: str
    """The public class's name, for error messages."""
    _name_advice: str
    """Begins the error for a missing name."""
    region: str | None = None

    def __init__(
        self,
        name: str,
        base_url: str | None,
        api_key: str | None,
        price: Price | None,
        retries: int,
        max_concurrent: int | None,
        per_minute: int | None,
        tokens_per_minute: int | None,
    ) -> None:
        if not isinstance(name, str) or not split_name(name)[1].strip():
            raise ConfigError(f"{self._name_advice}, not {name!r}.")
        kind = self._kind
        check_type(api_key, str | None, f"{kind}(api_key=)", "a string")
        keep_secret(api_key)
        self.name = name
        self.base_url = None if base_url is None else _check_url(base_url, f"{kind}(base_url=)")
        self.price = price
        self.retries = check_count(retries, f"{kind}(retries=)", least=0)
        self.max_concurrent = check_limit(max_concurrent, f"{kind}(max_concurrent=)")
        self.per_minute = check_limit(per_minute, f"{kind}(per_minute=)")
        self.tokens_per_minute = check_limit(tokens_per_minute, f"{kind}(tokens_per_minute=)")
        self.ready = False
        self._destination = Destination(quota=name)
        self._api_key = api_key
        self._provider, self._provider_name = split_name(name)
        self._base_name = self._provider_name
        self._preparing = forks.Lock()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def _given_url(self) -> str | None:
        variable = self._provider.url_variable
        if not self.base_url and variable and (found := os.environ.get(variable)):
            return _check_url(found, variable)
        return self.base_url

    @cached_property
    def _region(self) -> str:
        """Where the model runs, if it is on a cloud."""
        if (cloud := self._provider.cloud) is None:
            return ""
        region = cloud.region(self.region, self._given_url())
        if not re.fullmatch(r"[a-z0-9-]+", region):  # It becomes part of a host's name.
            raise ConfigError(f"The region of {self.name} is {region!r}, which names no region.")
        return region

    def _endpoint(self) -> Endpoint | None:
        """The address and key, from the arguments or the environment. None without an address."""
        provider, cloud = self._provider, self._provider.cloud
        usual_url = cloud.url(self._region) if cloud and cloud.url else provider.default_url
        if not (url := self._given_url() or usual_url):
            return None
        key = self._find_key()
        address = url.rstrip("/")
        if cloud:
            is_known = bool(re.fullmatch(cloud.hosts, urlsplit(url).hostname or ""))
            address = urlsplit(url).netloc if is_known else address
            account = [os.environ.get(name, "") for name in cloud.variables if not key]
        else:
            is_known, account = address == provider.default_url, []
        self._destination = Destination(
            quota=_digest(address, key or "", *account),
            server=_digest(address, self._provider_name),
            is_known=is_known,
        )

        from tenuto.models.hosted.http import OneSendClient

        url, _, query = url.partition("?")
        # A cloud's own path is sent, which a query for one of its other APIs would not suit.
        http = OneSendClient(secret_header=cloud.token_header) if cloud else OneSendClient(query)
        return Endpoint(self._base_name, url, key, http, self._region)

    def _find_key(self) -> str | None:
        variables = self._provider.key_variables
        candidates = (self._api_key, *map(os.environ.get, variables))
        key = next((key.strip() for key in candidates if key and key.strip()), None)
        keep_secret(key)
        if key is None and self._provider.vendor and not self._provider.cloud:
            raise ConfigError(
                f"{self.name} needs an API key. Set {variables[0]}, "
                f'or pass {self._kind}("{self.name}", api_key=...).'
            )
        if key and not (key.isascii() and key.isprintable()):
            raise ConfigError(
                f"The API key for {self.name} has characters that no key has. Reset it."
            )
        return key


class Model(ModelBase):
    """A chat model, with its address, price, options and limits.

    One object can serve any number of agents, threads and event loops. Agents call its methods
    for you. Calling `send` yourself bypasses budgets and the journal.

    Args:
        name: `provider:model`, such as "anthropic:claude-haiku-4-5". With no known prefix, it names
            a model on the OpenAI-compatible server at `base_url`.
        base_url: Where to send requests. By default, the provider's environment variable for it,
            or else the provider's usual address.
        api_key: By default, the provider's environment variable, such as `ANTHROPIC_API_KEY`.
        base_model: For a deployment or a fine-tune, the model that it is, such as "gpt-5.5". It
            gets that model's price, window and handling. A prefix says whose price applies.
        region: On `bedrock:` and `vertex:`, the region, by default from the cloud's usual
            variable. On `azure:`, the kind of deployment: "global", "data-zone" or "regional",
            which is the dearest and the default.
        price: Replaces the price table's entry. It is required for a model that the table lacks,
            except that `ollama:` and `local:` models are free by default.
        context_window: The most input tokens that estimates assume for one call. By default, the
            price table's figure. A longer request is still held in full.
        options: Settings for the provider under Pydantic AI's names, such as `temperature`. Any
            that could take a bill past its hold is refused.
        retries: Further attempts after a failure that may pass. Each has its own hold.
        max_concurrent: The most calls in flight with this address and key, in all processes on the
            database.
        per_minute: The most such calls that may begin in a minute.
        tokens_per_minute: The most tokens, in and out, that the calls of one minute may use.

    Raises:
        ConfigError: An argument is invalid.
    """

    _kind = "Model"
    _name_advice = 'A model needs a name like "openai:gpt-5.5"'
    backend: Backend
    """What answers for this model. `prepare` sets it."""

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        base_model: str | None = None,
        region: str | None = None,
        price: Price | None = None,
        context_window: int | None = None,
        options: Mapping[str, Any] | None = None,
        retries: int = 2,
        max_concurrent: int | None = None,
        per_minute: int | None = None,
        tokens_per_minute: int | None = None,
    ) -> None:
        check_type(price, Price | None, "Model(price=)", "Price(input=..., output=...)")
        check_type(options, Mapping | None, "Model(options=)", "a dict")
        super().__init__(
            name, base_url, api_key, price, retries, max_concurrent, per_minute, tokens_per_minute
        )
        self.context_window = check_limit(context_window, "Model(context_window=)")
        self.options = dict(options or {})
        self.base_model, self.region = base_model, region
        check_type(base_model, str | None, "Model(base_model=)", 'a name like "gpt-5.5"')
        check_type(region, str | None, "Model(region=)", "a string")
        if region is not None and not self._provider.cloud:
            raise ConfigError(f"{name} has no region=. It is for azure:, bedrock: and vertex:.")
        self._seller = self._provider  # Whose entry in the price table applies.
        if base_model is not None:
            named, self._base_name = split_name(base_model)
            if not self._base_name.strip() or self._provider is LOCAL:
                raise ConfigError(f"{name} cannot have base_model={base_model!r}.")
            if named is not COMPATIBLE and not (self._provider.cloud or named.cloud):
                self._seller = named
        on_cloud = self._provider.cloud and is_claude(self._base_name)
        maker = ANTHROPIC if on_cloud else self._seller
        self._image_tokens = maker.image_tokens
        self._own_tariff = price and maker.own_tariff(price)
        self._environment = self._provider.environment()
        if self._provider is not LOCAL:  # Its backend has options of its own.
            check_options(self.options, self._provider)

    def prepare(self) -> None:
        """Check the price and the key, and import the provider's SDK or load the weights.

        It blocks the first time, and does nothing after that. A run calls it in a thread.

        Raises:
            ConfigError: The model has no price, key or address, or cannot be loaded.
        """
        with self._preparing:
            if not self.ready:
                vars(self).pop("_region", None)  # Its variable may have changed since an estimate.
                self.worst_case(1, 1)
                self._window()
                self._environment = self._provider.environment()
                self.backend = self.connect()
                self.ready = True

    def connect(self) -> Backend:
        """Build the backend that answers for this model. A subclass may return its own."""
        if self._provider is LOCAL:
            from tenuto.models.local.backend import LocalBackend

            return LocalBackend(self._provider_name, self.options)
        endpoint, open_chat = self._endpoint(), self._provider.open_chat
        if endpoint is None and (variable := self._provider.url_variable):
            raise ConfigError(f"{self.name} needs an address. Set {variable}, or pass base_url=.")
        if not (endpoint and open_chat):
            raise self._unknown_provider()

        from tenuto.models.hosted.backend import HostedBackend

        client = open_chat(replace(endpoint, price=lambda: self._tariff().price), self.options)
        if self.base_model:
            # Pydantic AI picks a profile by the name that it sends. Keep the base model's.
            _ = client.model.profile
            vars(client.model)["_model_name"] = self._provider_name
        return HostedBackend(self.name, client, as_settings(self.options, client.model))

    def worst_case(self, input_tokens: int, max_tokens: int, *, cache: bool = True) -> int:
        """Return the most that one call can cost, in nano-dollars. It needs no key.

        Args:
            input_tokens: The most tokens that the call sends.
            max_tokens: The cap on its output, reasoning included.
            cache: Whether it asks for prompt caching, whose writes may cost more.
        """
        listing = None if self._own_tariff or self._provider.is_free else self._listing()
        tariffs = (self._tariff(), *(listing.successors if listing else ()))
        if self._seller.passes_output_cap(self._base_name):
            max_tokens = max(max_tokens, self._most_output())
        return max(tariff.worst_case(input_tokens, max_tokens, cache=cache) for tariff in tariffs)

    def bound(self, request: Request, anchor: Anchor | None = None) -> int:
        """Return the most input tokens that a request can be billed for, without sending it.

        Args:
            request: The request to measure.
            anchor: What this model reported for the request's earlier messages, if anything.
        """
        # No window limits this: a hold must stand even where the window's figure is wrong.
        tokens = input_bound(
            request,
            anchor,
            image_tokens=self._image_tokens,
            tool_size=_tool_tokens,
            pdf_size=self._pdf_tokens,
        )
        tokens += 0 if anchor else self._seller.hidden_tokens
        return tokens + (citation_tokens(request, anchor) if self.options.get("citations") else 0)

    def within_window(self, tokens: int) -> int:
        """Return a number of input tokens, or the context window if that is smaller.

        Args:
            tokens: The size of a request, as an estimate assumes it.
        """
        return min(tokens, self._window() or tokens)

    async def count(self, request: Request) -> int | None:
        """Ask the provider to count a request's input tokens, for a tighter figure than `bound`.

        Args:
            request: The request to measure.

        Returns:
            The count plus a margin, or None if the provider has no counter or the counter fails.
        """
        await self._prepare_in_thread()
        counter = getattr(self.backend, "count", None)
        counted = await counter(request) if counter else None
        return with_margin(counted) if counted else None

    async def send(self, request: Request, on_delta: OnDelta | None = None) -> Answer:
        """Make exactly one attempt, and return the reply with its cost.

        Args:
            request: What to send.
            on_delta: If given, the reply is streamed, and this gets each piece's kind and text.

        Raises:
            CallFailed: There was no reply. Its `outcome` says whether the call may be billed.
        """
        await self._prepare_in_thread()
        began = catalog.now()
        try:
            reply = sanitize(await self.backend.send(request, on_delta), request.messages)
        except CallFailed as failure:
            failure.args = (redact(str(failure)),)
            raise
        return Answer(reply, self._cost(reply, began))

    async def _prepare_in_thread(self) -> None:
        if not self.ready:
            await asyncio.to_thread(self.prepare)

    def _cost(self, reply: Reply, began: datetime) -> int | None:
        tariff, native = self._tariff(), reply.native or {}
        if reply.usage is None:
            return 0 if tariff.is_free else None
        tariffs, stated = [tariff], Decimal(native.get("stated_cost", 0))
        is_trusted = self._provider.states_cost
        if self.price is None and self._seller.vendor and not tariff.is_free:
            asked, tier = self._listed_name(), native.get("tier")
            served = native.get("served_by", asked)
            listing = catalog.look_up_served(self._seller, asked, served, self._region, tier)
            if listing:  # A call that runs into or out of peak hours may be billed at either rate.
                tariffs = [listing.tariff_at(began), listing.tariff_at(catalog.now())]
            elif not (stated and is_trusted):  # A model of unknown price answered.
                return None
        regional = native.get("regional", False)
        by_tokens = max(tariff.cost(reply.usage, regional=regional) for tariff in tariffs)
        return reconcile_cost(by_tokens, stated, may_be_lower=is_trusted)

    def _most_output(self) -> int:
        """For a model that the output cap does not bound."""
        listing = self._listing()
        if most := max((listing and listing.context_window) or 0, self.context_window or 0):
            return most
        raise ConfigError(
            f"{self.name} can bill reasoning and tool calls beyond max_tokens, so only its context "
            "window bounds a call. Give that: Model(..., context_window=...)."
        )

    def _pdf_tokens(self, pdf: Attachment) -> int:
        listing = self._listing()
        window = (listing and listing.context_window) or LARGEST_WINDOW
        most = max(window, self.context_window or 0)
        per_page = PAGE_TOKENS + (IMAGE_TOKENS if "gpt-4o-mini" in self._base_name else 0)
        return min(pages * per_page, most) if (pages := count_pages(pdf)) else most

    def _listed_name(self) -> str:
        """OpenAI bills a fine-tune at up to several times its base model's price."""
        is_tuned = self._provider.vendor == "openai" and self._provider_name.startswith("ft:")
        return self._provider_name if is_tuned else self._base_name

    def _listing(self) -> catalog.Listing | None:
        return catalog.look_up(self._seller, self._base_name, self._region)

    def _window(self) -> int | None:
        if self.context_window is None and (listing := self._listing()):
            return listing.context_window
        return self.context_window

    def _tariff(self) -> Tariff:
        if reason := self._seller.why_unbounded(self._base_name, self.price):
            raise ConfigError(f"No budget could hold {self.name}, because {reason}.")
        if self._own_tariff:
            return self._own_tariff
        if self._provider.is_free:
            return FREE
        if listing := catalog.look_up(self._seller, self._listed_name(), self._region):
            return listing.tariff
        if self._provider is COMPATIBLE and self.base_url is None:
            raise self._unknown_provider()
        address = "base_url=..., " if self.base_url else ""
        what = f"{self.name} ({self._listed_name()})" if self.base_model else self.name
        where = f" in the region {self._region!r}" if self._provider.vendor == "aws" else ""
        raise ConfigError(
            f"No price is known for {what}{where}, so no budget could hold it. Check the name, "
            "say which model it is with base_model=, or give dollars per million tokens: "
            f'Model("{self.name}", {address}{_PRICE_EXAMPLE}).'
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
    """Return the `Model` for a name, or the `Model` given.

    All callers get one object for a name, until the variable for its address or key changes.
    """
    if isinstance(value, Model):
        return value
    if not isinstance(value, str):
        raise ConfigError(f"A model is a name or a Model, not {type(value).__name__}.")
    with _sharing:
        model = _shared.get(value)
        if model is None or model._environment != model._provider.environment():
            model = _shared[value] = Model(value)
        return model


def _digest(*parts: str) -> str:
    """Short, so that it tells keys apart without being of use in guessing one."""
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:12]


def _check_url(url: str, what: str) -> str:
    try:
        parts = urlsplit(url)
        keep_url_secrets(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    except (ValueError, AttributeError):
        pass
    raise ConfigError(f"{what} must be an http or https URL, such as http://localhost:8000/v1.")
