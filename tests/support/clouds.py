"""Models on each cloud, and dummy credentials that keep every SDK on the loopback server."""

import json
import os
import socket

import pytest

from tenuto import Model

HAIKU = "anthropic.claude-haiku-4-5-20251001-v1:0"
_MODELS = {
    "azure-gpt": ("azure:prod-chat", {"base_model": "gpt-5.4-mini", "region": "data-zone"}),
    "azure-claude": (
        "azure:prod-claude",
        {"base_model": "claude-haiku-4-5", "region": "data-zone"},
    ),
    "azure-phi": ("azure:prod-phi", {"base_model": "phi-4", "region": "data-zone"}),
    "bedrock-claude": (f"bedrock:us.{HAIKU}", {}),
    "bedrock-nova": ("bedrock:us.amazon.nova-pro-v1:0", {}),
    "vertex-gemini": ("vertex:gemini-3.5-flash", {}),
    "vertex-claude": ("vertex:claude-haiku-4-5@20251001", {"region": "europe-west1"}),
}
every_route = pytest.mark.parametrize("route", _MODELS)


def cloud_model(route: str, **arguments) -> Model:
    name, usual = _MODELS[route]
    return Model(name, **{**usual, **arguments})


def sign_in(server, monkeypatch, folder) -> None:
    """Give each cloud's credential chain, and no key, so that it needs no host but `server`."""
    for name in list(os.environ):
        is_clouds = name.startswith(("AWS_", "AZURE_", "GOOGLE_CLOUD_", "IDENTITY_", "MSI_"))
        if is_clouds or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    user = dict.fromkeys(["client_id", "client_secret", "refresh_token"], "dummy")
    token = {"token": "dummy-google-token", "expiry": "2999-01-01T00:00:00Z"}
    (folder / "google.json").write_text(json.dumps({"type": "authorized_user", **user, **token}))
    for name, value in {
        "AZURE_OPENAI_ENDPOINT": f"{server.url}/azure",
        "AZURE_TOKEN_CREDENTIALS": "ManagedIdentityCredential",
        "AZURE_POD_IDENTITY_AUTHORITY_HOST": server.url,
        "IDENTITY_ENDPOINT": f"{server.url}/entra/token",
        "IDENTITY_HEADER": "dummy",
        "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": server.url,
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "DUMMYACCESSKEY",
        "AWS_SECRET_ACCESS_KEY": "dummy-aws-secret",
        "AWS_SESSION_TOKEN": "dummy-aws-token",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(folder / "aws-config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(folder / "aws-credentials"),
        "BOTO_CONFIG": str(folder / "boto"),
        "GOOGLE_VERTEX_BASE_URL": server.url,
        "GOOGLE_APPLICATION_CREDENTIALS": str(folder / "google.json"),
        "GOOGLE_CLOUD_PROJECT": "dummy-project",
        "NO_GCE_CHECK": "true",
    }.items():
        monkeypatch.setenv(name, value)

    resolve = socket.getaddrinfo

    def resolve_loopback(host, *arguments, **named):
        assert host in ("127.0.0.1", "localhost"), f"An SDK looked for {host}."
        return resolve(host, *arguments, **named)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
