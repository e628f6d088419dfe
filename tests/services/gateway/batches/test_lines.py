"""Batch files, however they were saved."""

import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sluice.services.gateway.batches.batch_objects import line_result
from sluice.services.gateway.batches.lines import BadFile, count_lines, read_lines
from sluice.services.gateway.http import limits

URL = "/v1/completions"


def line(name, **changes):
    fields = {"custom_id": name, "method": "POST", "url": URL, "body": {"prompt": "é\u2028🦊"}}
    return json.dumps(fields | changes, ensure_ascii=False)


def pages(data, size=2**20):
    return (data[start : start + size] for start in range(0, len(data), size))


def read(data, size=2**20):
    lines = list(read_lines(pages(data, size), URL))
    assert len(lines) == count_lines(pages(data, size))
    return lines


CLEAN = "".join(line(name) + "\n" for name in "abc")


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\r\r\n").encode(),
        ("\n \n" + CLEAN.replace("\n", " \t\n\n") + "\x1a").encode(),
        CLEAN.rstrip().encode(),
        b"".join(f"{line(name)}\r\n".encode("utf-8-sig") for name in "abc"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\u3000\n\u200b\n").encode(),
    ],
    ids=[
        *("bom", "crlf", "cr", "crcrlf", "blank", "unended", "joined", "utf-16", "utf-16-be"),
        "unicode-spaces",
    ],
)
def test_a_file_reads_like_a_clean_one_wherever_its_pages_end(data):
    clean = [(one.custom_id, one.body, None) for one in read(CLEAN.encode())]
    assert [json.loads(body)["prompt"] for _, body, _ in clean] == ["é\u2028🦊"] * 3
    for size in (4, 5, 7, 2**20):
        assert [(one.custom_id, one.body, one.problem) for one in read(data, size)] == clean


@pytest.mark.parametrize(
    ("bad", "code"),
    [
        ("{", "invalid_json_line"),
        ("[]", "invalid_json_line"),
        (line("x") + line("y"), "invalid_json_line"),
        ('{"custom_id": "\\ud800"}', "invalid_json_line"),
        ('{"body": ' + "[" * 100_000, "invalid_json_line"),
        (line("x", body={"prompt": "é"}).encode("cp1252"), "invalid_encoding"),
        (line(7), "invalid_custom_id"),
        (line("x" * 1025), "invalid_custom_id"),
        (line("first"), "duplicate_custom_id"),
        (line("x", method="GET"), "invalid_method"),
        (line("x", url="/admin/pause"), "mismatched_url"),
        (line("x", body=None), "invalid_body"),
        ('{"custom_id": "x"}', "invalid_body"),
        (line("x", body={"stream": True}), "unsupported_parameter"),
        (line("x", body={"stream": True}).replace("str", "\\u0073tr"), "unsupported_parameter"),
        (line("x" * 2 * limits.MAX_BODY_BYTES), "line_too_long"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_bad_line_has_the_number_that_an_editor_shows_and_spares_the_rest(bad, code):
    bad = bad if isinstance(bad, bytes) else bad.encode()
    lines = read(b"\r\n".join([line("first").encode(), b"", bad, line("last").encode()]))
    found = [(one.number, one.problem and one.problem.code) for one in lines]
    assert found == [(1, None), (3, code), (4, None)]


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (b"", "empty_file"),
        (b"\xef\xbb\xbf\r\n", "empty_file"),
        (b"{}\n" * 50_001, "too_many_requests"),
        (b"\n" * 2_000_000, "too_many_lines"),
        (CLEAN.encode("utf-16")[:-1], "invalid_encoding"),
    ],
    ids=["empty", "blank", "long", "all blank", "cut"],
)
def test_a_file_that_cannot_run_says_why(data, code):
    with pytest.raises(BadFile) as error:
        count_lines(pages(data))
    assert error.value.problem.code == code


def test_a_file_of_one_huge_line_is_never_held_whole():
    tracemalloc.start()
    (only,) = read_lines(iter([b"x" * 2**20] * 200), URL)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert only.problem.code == "line_too_long" and peak < 5 * limits.MAX_BODY_BYTES


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.integers(0, len(line("b"))), st.binary(max_size=6) | st.text(max_size=4).map(str.encode))
def test_any_damage_to_a_line_gives_answers_of_one_line_each_and_spares_its_neighbours(at, junk):
    middle = line("b").encode()
    lines = read(
        b"\n".join([line("a").encode(), middle[:at] + junk + middle[at:], line("c").encode()])
    )
    assert lines[0].problem is lines[-1].problem is None
    for one in lines:
        (text,) = (
            line_result(one.number, one.custom_id, None, one.problem).data.decode().splitlines()
        )
        assert json.loads(text)["custom_id"] == one.custom_id
