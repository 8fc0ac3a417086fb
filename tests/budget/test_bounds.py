from dataclasses import replace

import pytest

from tenuto.messages import Attachment, Prompt, Reasoning, Reply, Request, ToolResult, ToolSpec
from tenuto.pricing import bounds
from tenuto.pricing.bounds import Anchor, input_bound, message_tokens, schema_tokens, text_tokens
from tenuto.usage import Usage

TOOL = ToolSpec("lookup", "x" * 5000, {"type": "object"})


@pytest.mark.parametrize(("text", "size"), [("abc", 3), ("é数🙂", 9), ("\ud800", 3)])
def test_text_is_bounded_by_its_bytes(text, size):
    assert text_tokens(text) == size


@pytest.mark.parametrize(
    "addition",
    [
        {"instructions": "x" * 5000},
        {"tools": (TOOL,)},
        {"output": {"description": "x" * 5000}},
        {"messages": (Prompt(("x" * 5000,)),)},
        {"messages": (Prompt((Attachment(b"x" * 5000, "text/csv"),)),)},
        {"messages": (ToolResult("1", "lookup", {"rows": "x" * 5000}),)},
    ],
)
def test_every_part_of_a_request_counts_once(addition):
    assert 5000 < input_bound(replace(Request(()), **addition)) < 6200


def test_an_anchor_replaces_everything_before_it():
    added = Prompt(("More.",))
    request = Request((Prompt(("x" * 9000,)), added), "y" * 9000, (TOOL,))
    assert input_bound(request, Anchor(1, 700)) == 700 + message_tokens(added)


def test_an_anchor_allows_for_a_change_in_which_tools_are_offered():
    request = Request((), tools=(TOOL,))
    assert input_bound(replace(request, allow_tools=False), Anchor(0, 700)) > 700
    assert input_bound(request, Anchor(0, 700, allow_tools=False)) > 5700


@pytest.mark.parametrize("usage", [Usage(1, 9000), Usage(1, 9500, reasoning_tokens=9000)])
def test_signed_reasoning_is_bounded_by_what_was_reported_not_by_its_summary(usage):
    assert 9000 < message_tokens(Reply((Reasoning("Hm.", {"signature": "s"}),), usage=usage)) < 9100
    assert message_tokens(Reply((Reasoning("Hm."),), usage=usage)) < 100


def test_a_small_file_can_be_many_tokens():
    assert message_tokens(Prompt((Attachment(b"x", "image/png"),))) > bounds.IMAGE_TOKENS
    assert message_tokens(Prompt((Attachment(b"x", "application/pdf"),))) > bounds.LARGEST_WINDOW


def test_a_shared_definition_counts_at_each_use_and_recursion_ends():
    node = {"description": "x" * 1000, "items": {"$ref": "#/$defs/Node"}}
    uses = {name: {"$ref": "#/$defs/Node"} for name in "abc"}
    assert 3000 < schema_tokens({"properties": uses, "$defs": {"Node": node}}) < 3500
