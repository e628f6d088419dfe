"""Keeps control tokens that were typed in a message from acting as tokens.

A chat template turns messages and its own markers into one text. To tell them apart afterwards:

    in a message     <|im_end|>       in the template    <|im_end|>
    1. escaped       <MARK|im_end|>                      <|im_end|>
    2. rendered      <MARK|im_end|>                      <|im_end|>
    3. aliased       <|im_end|>                          ALIAS

The tokenizer reads an alias as its token, and all else in such a prompt as text. The mark is a
random number, which passes through `tojson`, `trim` and `upper` as it is.
"""

import itertools
import re
import secrets
from collections.abc import Collection, Iterable
from typing import Any

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.limits import MAX_CONTROL_TOKENS

BRACKETED = re.compile(r"<.+>|\[.+]|\uff5c.+\uff5c")  # the last for DeepSeek's DSML
BARRED = re.compile(r"<[|\uff5c].*>|<.*[|\uff5c]>")  # <|file_sep|>, and DeepSeek's wide bars


class AliasedText(str):
    """A prompt in which only aliases are control tokens."""


def random_digits() -> str:
    return f"{secrets.randbelow(10**18):018}"


def may_be_control(added: dict[str, Any]) -> bool:
    """Whether an entry of tokenizer.json's `added_tokens` is special or has a marker's form."""
    return bool(added.get("special") or BRACKETED.fullmatch(added["content"]))


def control_tokens_among(tokens: Iterable[str], special: Collection[str], known: str) -> list[str]:
    """Pick the added tokens that act as control tokens.

    Qwen's <think> is not flagged special. But nor is Gemma's <table>, which is only a word. `known`
    is a text with the markers that the model's templates and parsers use.
    """
    return [t for t in tokens if t in special or t in known or BARRED.fullmatch(t)]


class TypedTokens:
    """Finds the characters of a text at which a control token could form in a rendered prompt."""

    def __init__(self, tokens: Collection[str], literals: Collection[str], rewrites: bool) -> None:
        """`literals` are the template's own strings. With `rewrites`, it may edit a message."""
        self._initials = {token[0] for token in tokens}
        starts = []
        for initial in self._initials:
            rests = [token[1:] for token in tokens if token[0] == initial]
            # The next text may finish a marker that this one begins. An edit may make one of any.
            rest = any_of(rests, unfinished=not initial.isalnum())
            anywhere = rewrites and not initial.isalnum()
            starts.append(re.escape(initial) + ("" if anywhere else f"(?={rest})"))
        self._start = re.compile("|".join(starts) or "(?!)")
        # A template that writes "<" + key + ">" begins a marker that the key may finish.
        longest = max(map(len, tokens), default=0)
        written = {text[-size:] for text in literals for size in range(1, longest)}
        ends = {
            token[size:]
            for token in tokens
            for size in range(1, len(token))
            if token[:size] in written and not token[0].isalnum()
        }
        self._end = re.compile(rf"\s*+(?=\S)(?={any_of(ends, unfinished=True)}).") if ends else None

    def split(self, text: str) -> list[str]:
        """Cut the text after each character at which a control token could begin."""
        cuts = []
        if self._end and (found := self._end.match(text)):
            cuts.append(found.end())
        if any(map(text.__contains__, self._initials)):
            starts = self._start.finditer(text, cuts[0] if cuts else 0)
            cuts += [found.end() for found in itertools.islice(starts, MAX_CONTROL_TOKENS + 1)]
        return [text[a:b] for a, b in itertools.pairwise([0, *cuts, None])] if cuts else [text]


class Escaper:
    """Marks the control tokens in one request's texts."""

    def __init__(self) -> None:
        self.count = 0
        self.mark = ""

    def escape(self, value: Any, typed: TypedTokens) -> Any:
        """Copy a JSON value, with a mark after the first character of each token in its strings."""
        if isinstance(value, str):
            pieces = typed.split(value)
            if len(pieces) == 1:
                return value
            self.count += len(pieces) - 1
            _check_count(self.count)
            self.mark = self.mark or random_digits()
            return self.mark.join(pieces)
        if isinstance(value, list):
            return [self.escape(item, typed) for item in value]
        if isinstance(value, dict):
            return {
                self.escape(key, typed): self.escape(item, typed) for key, item in value.items()
            }
        return value


class Aliases:
    """Secret second names for a tokenizer's control tokens."""

    def __init__(self, tokens: Collection[str]) -> None:
        secret = random_digits()
        self.of = {token: f"<{secret}{number}>" for number, token in enumerate(tokens)}
        self._token = re.compile(any_of(tokens))

    def put_in(self, rendered: str, mark: str) -> tuple[AliasedText, bool]:
        """Alias the tokens that have no mark. Also say whether the marks kept any from forming."""
        kept: list[str] = []

        def alias(found: re.Match[str]) -> str:
            if mark and rendered.startswith(mark, found.end()):
                return found[0]
            kept.append(found[0])
            _check_count(len(kept))
            return self.of[found[0]]

        text = self._token.sub(alias, rendered).replace(mark, "")
        return AliasedText(text), self._token.findall(rendered.replace(mark, "")) != kept


def any_of(words: Iterable[str], *, unfinished: bool = False) -> str:
    """A regex for the longest of some words, as a tree, so that their number costs no time.

    With `unfinished`, it also matches the beginning of a word if only blanks are left after it.
    """
    ordered = sorted(words)
    branches = [
        re.escape(initial) + any_of([word[1:] for word in group], unfinished=unfinished)
        for initial, group in itertools.groupby(filter(None, ordered), key=lambda word: word[0])
    ]
    if "" in ordered:
        branches.append("")
    elif unfinished and ordered:
        branches.append(r"\s*+\Z")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"


def _check_count(count: int) -> None:
    if count > MAX_CONTROL_TOKENS:
        raise ApiError(f"messages holds over {MAX_CONTROL_TOKENS} control tokens.", "messages")
