"""Cuts text, as it arrives, into chunks that sound right when each is spoken alone."""

import re
from typing import Literal

Border = Literal["sentence", "clause", "conjunction", "word"]

# For the first chunk, the second and the rest: from how many characters a border of each kind will
# do. The listener waits for the first; each later one is made while the one before it plays.
LENGTHS: list[dict[Border, int]] = [
    {"sentence": 0, "clause": 0, "conjunction": 20, "word": 60},
    {"sentence": 0, "clause": 30, "conjunction": 60, "word": 160},
    {"sentence": 0, "clause": 80, "conjunction": 160, "word": 280},
]
MAX_CHUNK = 400  # text with no border at all is cut by here

# A gap counts once the word after it has begun, so the cuts do not depend on how text arrives.
# Chinese and Japanese put no space after their marks: \u3002, \uff01 and \uff1f end a sentence.
WIDE_STOPS, WIDE_PAUSES = "\u3002\uff01\uff1f", "\u3001\uff0c\uff1a\uff1b"
CLOSERS = "\"')]}*_`\u2019\u201d\u00bb\u300d\u300f\uff09"
OPENERS = "\"'([{*_`\u2018\u201c\u00ab"
GAP = re.compile(rf"\s+(?=\S)|(?<=[{WIDE_STOPS}{WIDE_PAUSES}])(?=[^\W\d])|(?<=\u2014)(?=[^\W\d])")
WORD = re.compile(r"\S{1,16}")
DOTTED = re.compile(r"(?:[^\W\d_]{1,2}\.){2,}|[^\W\d_]\.")  # e.g., Ph.D., U.S. and initials
ORDINAL = re.compile(r"\d{1,2}\.")  # of a list's item, or of a day in many languages
ABBREVIATIONS = frozenset(
    """mr mrs ms dr prof sr jr st mt ft gen col lt sgt capt gov sen rep rev hon pres fr messrs mme
    vs etc al cf viz approx ca est dept univ inc ltd co corp bros ave blvd rd fig figs eq vol ch
    sec pp ed ref tel ext min max avg hr hrs lb lbs oz sq jan feb mar apr jun jul aug sep sept oct
    nov dec mon tue tues thu thur thurs fri bzw usw nr sra""".split()  # noqa: SIM905
)
CONJUNCTIONS = frozenset(
    """and but or so because although though while when where which who that if unless since
    until""".split()  # noqa: SIM905
)
NUMBER_WORDS = frozenset(
    """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
    sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety
    hundred thousand million billion trillion""".split()  # noqa: SIM905
)


class TextChunker:
    """Gathers text and cuts it into chunks which, joined, are the text."""

    def __init__(self) -> None:
        self._text = ""
        self._chunks = 0
        self._judged = 0  # no gap that ends before this is a cut

    def add(self, text: str, *, last: bool = False) -> list[str]:
        """Return the chunks that are now whole. With `last`, the rest follows, even if empty."""
        self._text += text
        chunks = []
        while cut := self._next_cut(last):
            chunks.append(self._text[:cut])
            self._text, self._judged = self._text[cut:], 0
            self._chunks += 1
        if last:
            chunks.append(self._text)
            self._text = ""
        return chunks

    def _next_cut(self, last: bool) -> int:
        text, lengths = self._text, LENGTHS[min(self._chunks, len(LENGTHS) - 1)]
        for gap in GAP.finditer(text, self._judged, MAX_CHUNK + 1):
            before, word = text[: gap.start()], WORD.match(text, gap.end())
            assert word is not None
            border = _border(before, gap[0], word[0])
            is_whole = last or word.end() < len(text) or len(word[0]) == 16
            # Punctuation decides with the next word's first letter. Anything else needs all of it.
            if not is_whole and not (border in ("sentence", "clause") and word[0][0].isalpha()):
                return 0
            if border and len(before) >= lengths[border] and any(map(str.isalpha, before)):
                return gap.end()
            self._judged = gap.end()
        return _forced_cut(text[:MAX_CHUNK]) if len(text) > MAX_CHUNK else 0


def _forced_cut(text: str) -> int:
    """Where to cut text with no border, such as a list of numbers: after an item, or a word."""
    found = re.match(r"(?s).*[,;]\s", text) or re.match(r"(?s).*\S\s", text)
    return found.end() if found else len(text)


def _border(before: str, gap: str, after: str) -> Border | None:
    """The kind of border at a gap. None where a cut would part a number or an abbreviation."""
    word = (before.rsplit(None, 1) or [""])[-1].rstrip(CLOSERS).lstrip(OPENERS)
    if not word:
        return None
    if "\n" in gap or word[-1] in "!?" + WIDE_STOPS:
        return "sentence"
    if word[-1] == ".":
        if DOTTED.fullmatch(word) or ORDINAL.fullmatch(word) or word[:-1].lower() in ABBREVIATIONS:
            return None
        # "No. 5", or an abbreviation that the list lacks.
        goes_on = after[0].islower() or (after[0].isdigit() and len(word) <= 4)
        return None if goes_on else "sentence"
    if word[-1] in ",;:\u2014\u2013\u2026" + WIDE_PAUSES:
        return None if word[-2:-1].isdigit() and after[0].isdigit() else "clause"  # May 4, 1970
    next_word = after.lower().rstrip(".,;:!?")
    if word[-1].isdigit() or after[0].isdigit():
        return None  # 10 000, 3 million, 5 kg, $ 5
    if {word.lower().rpartition("-")[2], next_word.partition("-")[0]} & NUMBER_WORDS:
        return None  # twenty five, nineteen eighty-four
    return "conjunction" if next_word in CONJUNCTIONS else "word"
