import pytest

from sluice.services.gateway.speech.text_chunker import TextChunker
from sluice.services.stages.speech.spoken_text import spoken_text

READINGS = {
    "It costs $49.95.": "It costs 49 dollars and 95 cents.",
    "$1, $1.01, $0.50, $.99 or US$20.00": (
        "1 dollar, 1 dollar and 1 cent, 50 cents, 99 cents or 20 dollars"
    ),
    "£5.50, €1,299, ¥300 and 20 €": "5 pounds and 50 pence, 1,299 euros, 300 yen and 20 euros",
    "$1.25 million, $5M or ~$3bn": (
        "1.25 million dollars, 5 million dollars or about 3 billion dollars"
    ),
    "$10-$20, $2-3 billion or $0.002": "10 to 20 dollars, 2 to 3 billion dollars or 0.002 dollars",
    "**\\$5** for 5 more, or $9/month": "5 dollars for 5 more, or 9 dollars per month",
    "See [the guide](https://example.com/a).": "See the guide.",
    '![A cat](cat.png "Tom") and [Go](https://w.org/Go_(game))!': "A cat and Go!",
    "See [the guide][1].[^2]\n\n[1]: https://example.com/a": "See the guide.",
    "Go to https://www.example.com/a now": "Go to example.com/a now",
    "| Name | Age |\n|:--|---:|\n| Ann | 7 |": "Name, Age Ann, 7",
    "- [x] ~~old~~ new<br>\n```python\nx\n```": "old new x",
    "On 2024-03-15 at 3:00 pm or 14:05": "On March 15, 2024 at 3 pm or 14 oh 5",
    "Add 3/4 cup, wait 10-20 ms at 70°F": (
        "Add three quarters cup, wait 10 to 20 milliseconds at 70 degrees Fahrenheit"
    ),
    "#1 goes 1 km/h": "number 1 goes 1 kilometer per hour",
}


@pytest.mark.parametrize("text", READINGS)
def test_text_is_read_as_a_person_would_read_it(text):
    assert spoken_text(text, "en-us") == READINGS[text]


@pytest.mark.parametrize("text", ["Call 555-123-4567 on 1/2/2024.", "2 * 3 is $2x$, in v1.2-3"])
def test_what_only_looks_like_a_rule_is_left_alone(text):
    assert spoken_text(text, "en-gb") == text


def test_another_language_gets_no_english_words():
    assert spoken_text("[Es](http://a.de) kostet €49,95.", "de") == "Es kostet 49,95 €."


def test_a_link_whose_text_is_cut_into_two_chunks_has_no_target_read():
    chunks = TextChunker().add("See [the guide, part two](https://example.com/a).", last=True)
    assert [spoken_text(chunk, "en") for chunk in chunks] == ["See the guide,", "part two."]
