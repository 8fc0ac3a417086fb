import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenuto.knowledge.chunking import Chunker

PARTS = ["word", " ", ". ", "\n", "\n\n", "# ", "```", "x" * 50, "\u3002", "\u732b"]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PARTS), max_size=60))
def test_every_chunk_fits_and_nothing_is_lost(parts):
    text = "".join(
        part + (chr(0x4E00 + n) if part == "word" else "") for n, part in enumerate(parts)
    )
    chunks = Chunker(30, len).split(text)
    assert all(0 < len(chunk) <= 30 and chunk in text for chunk in chunks)
    kept = iter("".join(chunks))
    assert all(character in kept for character in "".join(text.split()))


def test_headings_stay_with_their_text_and_code_is_no_heading():
    first = "# Guide\n\n## Setup\n\n```sh\n# comment\n```"
    assert Chunker(99, len).split(f"{first}\n\n## Use\n\nRun it.") == [first, "## Use\n\nRun it."]


def test_a_long_paragraph_breaks_between_sentences_and_overlaps():
    sentences = [f"Line {n}." for n in range(7)]
    chunks = Chunker(32, len).split(" ".join(sentences))
    assert chunks == [" ".join(sentences[:4]), " ".join(sentences[3:])]


@pytest.mark.parametrize("unit", ["a", " ", "\n", "# a\n", "```\n", ". ", '."', "\n "])
def test_the_work_is_in_proportion_to_the_text(unit):
    measured = []
    Chunker(200, lambda text: measured.append(len(text)) or len(text) // 4).split(unit * 50_000)
    assert sum(measured) <= 4 * 50_000 * len(unit)
