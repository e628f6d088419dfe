import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sluice.services.gateway.speech.text_chunker import MAX_CHUNK, TextChunker

FILLER = "the quiet river ran past the old mill near the small town "


def cut(*parts):
    cutter = TextChunker()
    return [chunk for part in parts for chunk in cutter.add(part)] + cutter.add("", last=True)


@pytest.mark.parametrize(
    "chunks",
    [
        ["Hello, ", "world, it is me. ", "Is it? ", '"Yes!" ', "Good."],
        ["The cat sat on the warm mat ", "and slept."],
        ["It ended in 1999. ", "Then came more."],
        ["Steps:\n", "1. Mix it\n", "2. Bake it."],
        ["你好，", "世界。", "再见。"],
        ["Wait—", "what?"],
        ["... Well, ", "yes."],
    ],
)
def test_text_is_cut_at_sentence_and_clause_borders(chunks):
    assert cut("".join(chunks)) == chunks


def test_the_first_chunk_is_short_and_later_ones_keep_their_clauses():
    sentence = "When it rains, the streets are wet, and we stay in. "
    assert cut(sentence * 2) == [
        "When it rains, ",
        "the streets are wet, and we stay in. ",
        sentence,
    ]
    assert 60 <= len(cut(FILLER * 3)[0]) <= 70


def test_a_chunk_leaves_with_the_first_letter_after_it():
    cutter = TextChunker()
    assert cutter.add("Hello there.") == []
    assert cutter.add(" H") == ["Hello there. "]


@pytest.mark.parametrize(
    "whole",
    [
        *("3.14159", "1,234,567.89", "12:30:45", "10 000 000", "$3 million", "May 4, 1970"),
        *("v1.2.3", "192.168.0.1", "3. Oktober", "No. 5", "two hundred thousand people", "5 kg"),
        *("Dr. Smith", "Mrs. Jones", "e.g. Paris", "U.S. Army", "J. R. R. Tolkien", "Ph.D. Thesis"),
        *("(Prof. Lee)", "p.m. Monday", "Fig. 2", "vs. Them", "example.com/a?b=1", "abbr. word"),
        *("twenty five", "one hundred and six", "Nineteen eighty-four", "three point one four"),
    ],
)
def test_no_cut_falls_inside_a_number_or_an_abbreviation(whole):
    for opening in ("", "One. Two. "):
        for length in range(300):  # so that each limit on length falls on each of its gaps
            text = f"{opening}{(FILLER * 6)[:length]} {whole} stays"
            assert any(whole in chunk for chunk in cut(text)), cut(text)


@pytest.mark.parametrize(("number", "gap"), [("1133", ", "), ("1133", " "), ("10 000 000", ", ")])
def test_a_long_list_of_numbers_is_cut_between_them(number, gap):
    for shift in range(12):
        text = "0" * shift + (number + gap) * 200
        chunks = cut(text)
        assert all(chunk.endswith(number + gap) for chunk in chunks)
        assert max(map(len, chunks)) <= MAX_CHUNK
        assert cut(*text) == chunks


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from(
            [*'.,!?\n "—。', "Dr", "A", "an", "and", " and", "3", " mill", "ion", "x" * 150, FILLER]
        ),
        max_size=40,
    )
)
def test_the_chunks_are_the_text_however_it_arrives(parts):
    text = "".join(parts)
    chunks = cut(text)
    assert "".join(chunks) == text
    assert max(map(len, chunks)) <= MAX_CHUNK
    assert cut(*parts) == cut(*text) == chunks
