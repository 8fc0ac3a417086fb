"""A model's default output limit, and requests whose limit has been lowered."""

import subprocess
import sys

import pytest
from genai_prices.data_snapshot import get_snapshot
from pydantic_ai.profiles.anthropic import anthropic_model_profile
from pydantic_ai.profiles.openai import openai_model_profile
from pydantic_ai.providers.deepseek import DeepSeekProvider

from tenuto import Model
from tests.support.clouds import HAIKU, cloud_model, every_route
from tests.support.models import ask
from tests.support.provider_server import DIALECTS, MODELS, Say

HIGH = {"thinking": "high"}


def to_budget(tokens: int) -> dict:
    return {"anthropic_thinking": {"type": "enabled", "budget_tokens": tokens}}


@pytest.mark.parametrize(
    ("name", "options", "least", "default", "most"),
    [
        ("anthropic:claude-haiku-4-5", {}, 1, 4096, 64_000),
        ("anthropic:claude-haiku-4-5", HIGH, 1025, 16_384, 64_000),
        ("anthropic:claude-haiku-4-5", to_budget(30_000), 1025, 34_096, 64_000),
        ("anthropic:claude-opus-4-1", to_budget(30_000), 1025, 32_000, 32_000),
        ("anthropic:claude-opus-4-8", HIGH, 1, 16_384, 128_000),
        ("anthropic:claude-opus-5-5", {}, 1, 16_384, 128_000),
        (f"bedrock:global.{HAIKU}", HIGH, 1025, 16_384, 64_000),
        ("bedrock:us.deepseek.r1-v1:0", {}, 1, 16_384, None),
        ("vertex:claude-sonnet-4@20250514", HIGH, 1025, 16_384, 64_000),
        ("openrouter:anthropic/claude-opus-4.8", HIGH, 1025, 16_384, 128_000),
        ("openai:gpt-5.5", {}, 16, 16_384, 128_000),
        ("openai:gpt-5.5", {"openai_reasoning_effort": "none"}, 16, 4096, 128_000),
        ("openai:gpt-5.4-mini", {}, 16, 4096, 128_000),
        ("openai:o3", {"thinking": False}, 16, 16_384, 100_000),
        ("openai-chat:gpt-4-turbo", HIGH, 1, 4096, 4096),
        ("google:gemini-3.5-flash", {}, 1, 16_384, 65_535),
        ("google:gemini-3.5-flash-lite", {}, 1, 4096, 65_535),
        ("google:gemini-2.0-flash", {}, 1, 4096, 8192),
        ("xai:grok-4-fast-non-reasoning", {}, 1, 4096, None),
        ("ollama:qwen3:8b", {}, 1, 16_384, None),
        ("ollama:llama3.2", {}, 1, 4096, None),
        ("local:Qwen/Qwen3-0.6B", {"enable_thinking": False}, 1, 4096, None),
    ],
)
def test_the_limits_follow_from_the_name_and_options(name, options, least, default, most):
    model = Model(name, options=options)
    assert model.least_output == least
    assert (model.default_max_tokens, model.most_output) == (default, most)


def test_a_deployment_has_the_limits_of_its_base_model():
    assert Model("azure:prod", base_model="gpt-5.5").default_max_tokens == 16_384


def test_the_default_imports_no_sdk():
    check = "tenuto.Model('openai:gpt-5.5').default_max_tokens, 'pydantic_ai' in sys.modules"
    command = [sys.executable, "-c", f"import sys, tenuto; print({check})"]
    assert subprocess.check_output(command, text=True).split() == ["16384", "False"]


@pytest.mark.parametrize(
    ("vendor", "profile_of"),
    [
        ("anthropic", anthropic_model_profile),
        ("openai", openai_model_profile),
        ("deepseek", DeepSeekProvider.model_profile),
    ],
)
def test_the_limits_agree_with_pydantic_ais_profiles(vendor, profile_of):
    for listed in get_snapshot().find_provider(None, vendor, None).models:
        name, profile = f"{vendor}:{listed.id}", profile_of(listed.id)
        if profile.get("thinking_always_enabled") or profile.get("thinking_enabled_by_default"):
            assert Model(name).default_max_tokens == 16_384, name
        if most := profile.get("anthropic_max_output_tokens"):
            assert Model(name).most_output == most, name
        if vendor == "anthropic":
            is_adaptive = profile.get("anthropic_supports_adaptive_thinking")
            assert Model(name, options=HIGH).least_output == (1 if is_adaptive else 1025), name


async def assert_every_limit_holds(server, model: Model) -> None:
    server.respond = lambda seen: Say("word " * 20_000)
    for limit in max(256, model.least_output), 1500, 2048, 8000:
        reply = (await model.send(ask(max_tokens=limit))).reply
        assert (reply.finish, reply.usage.output_tokens) == ("length", limit)


@pytest.mark.parametrize("name", [*MODELS.values(), *DIALECTS.values()])
async def test_a_lowered_limit_is_valid_on_each_provider(server, name):
    await assert_every_limit_holds(server, Model(name, options=HIGH))


@every_route
async def test_a_lowered_limit_is_valid_on_each_cloud(clouds, route):
    await assert_every_limit_holds(clouds, cloud_model(route, options=HIGH))
    if "claude" in route:
        await assert_every_limit_holds(clouds, cloud_model(route, options=to_budget(8000)))


@pytest.mark.parametrize(
    ("name", "options", "field", "budgets"),
    [
        (MODELS["anthropic"], HIGH, "thinking.budget_tokens", [12_288, 6144, 6144, 3072, 1024]),
        (DIALECTS["openrouter"], HIGH, "reasoning.max_tokens", [12_288, 6144, 6144, 3072, 1024]),
        (
            MODELS["anthropic"],
            to_budget(8000),
            "thinking.budget_tokens",
            [8000, 8000, 8000, 3072, 1024],
        ),
        (
            MODELS["gemini"],
            {"google_thinking_config": {"thinking_budget": 8000}},
            "generationConfig.thinkingConfig.thinking_budget",
            [8000, 8000, 8000, 3072, 768],
        ),
    ],
)
async def test_a_thinking_budget_shrinks_in_steps(server, name, options, field, budgets):
    model = Model(name, options=options)
    for limit in 16_384, 15_000, 9000, 8000, 1025:
        await model.send(ask(max_tokens=limit))
    sent = [seen.body for seen in server.requests]
    for key in field.split("."):
        sent = [part[key] for part in sent]
    assert sent == budgets
