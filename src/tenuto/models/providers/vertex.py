"""`vertex:` models: Gemini and Claude on Google Cloud."""

import os
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from tenuto.errors import ConfigError
from tenuto.models.providers import anthropic, google
from tenuto.models.providers.base import ChatClient, Cloud, Endpoint, Provider

_HOST = r"(?:([\w-]+)-aiplatform|aiplatform(?:\.(\w+)\.rep)?)\.googleapis\.com"
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_ONE_PRICE_EVERYWHERE = re.compile(r"gemini-[12]\.|claude-(3|4-|opus-4-1)")
_REGIONAL_FACTOR = Decimal("1.1")
# After this day the Gemini API serves these names with newer models, whose prices the table gives.
_REROUTED = dict.fromkeys(
    ("gemini-2.5-pro", "gemini-2.5-flash"), datetime(2026, 11, 30, tzinfo=UTC)
)


def _region(given: str | None, url: str | None) -> str:
    if not given and (host := re.search(_HOST, url or "")):
        return host[1] or host[2] or "global"
    return given or os.environ.get("GOOGLE_CLOUD_LOCATION") or "global"


def _url(region: str) -> str:
    if region in ("us", "eu"):
        return f"https://aiplatform.{region}.rep.googleapis.com"
    return f"https://{'' if region == 'global' else f'{region}-'}aiplatform.googleapis.com"


def _price_factor(model: str, region: str) -> Decimal:
    at_list_price = region == "global" or _ONE_PRICE_EVERYWHERE.match(model)
    return Decimal(1) if at_list_price else _REGIONAL_FACTOR


def _sign_in() -> tuple[Any, str]:
    """Application Default Credentials, and the project to bill."""
    from google.auth import default
    from google.auth.exceptions import GoogleAuthError

    try:
        credentials, project = default(scopes=[_SCOPE])
    except GoogleAuthError as error:
        raise ConfigError(
            "A vertex: model needs Google Cloud credentials. Run `gcloud auth application-default "
            f"login`, or set GOOGLE_APPLICATION_CREDENTIALS. {error.args[0]}"
        ) from None
    if not (project := os.environ.get("GOOGLE_CLOUD_PROJECT") or project):
        raise ConfigError("A vertex: model needs a project. Set GOOGLE_CLOUD_PROJECT.")
    return credentials, project


def _open_claude(endpoint: Endpoint, options: Mapping[str, Any]) -> ChatClient:
    from anthropic.lib.vertex import AsyncAnthropicVertex

    credentials, project = _sign_in()  # An API key is good only for Google's own models.
    sdk = AsyncAnthropicVertex(
        base_url=f"{endpoint.url.rstrip('/')}/v1",
        region=endpoint.region,
        project_id=project,
        credentials=credentials,
        http_client=endpoint.http,
        max_retries=0,
    )
    return anthropic.claude(endpoint.model, sdk, options)


def _open_chat(endpoint: Endpoint, options: Mapping[str, Any]) -> ChatClient:
    if anthropic.is_claude(endpoint.model):
        return _open_claude(endpoint, options)
    if "gemini" not in endpoint.model.lower():
        raise ConfigError(
            f"vertex: reaches Gemini and Claude, and {endpoint.model!r} is neither. For a tuned "
            "model's endpoint, say which it is with base_model=."
        )

    from pydantic_ai.providers.google_cloud import GoogleCloudProvider

    access: dict[str, Any] = {"api_key": endpoint.key}
    if endpoint.key is None:
        credentials, project = _sign_in()
        access = {"credentials": credentials, "project": project, "location": endpoint.region}
    provider = google.sharing_tls(GoogleCloudProvider)(
        **access, base_url=endpoint.url, http_client=endpoint.http
    )
    return google.gemini(endpoint.model, provider)


VERTEX = Provider(
    "vertex",
    vendor="google",
    url_variable="GOOGLE_VERTEX_BASE_URL",
    key_variables=("GOOGLE_CLOUD_API_KEY",),
    image_tokens=google.GOOGLE.image_tokens,
    cloud=Cloud(
        hosts=_HOST,
        variables=("GOOGLE_CLOUD_PROJECT", "GOOGLE_APPLICATION_CREDENTIALS"),
        region=_region,
        region_variables=("GOOGLE_CLOUD_LOCATION",),
        url=_url,
        price_factor=_price_factor,
        priced_as_of=_REROUTED,
    ),
    open_chat=_open_chat,
)
