"""From allowed_token_ids, bad_words and thinking_token_budget to a worker's TokenRules."""

from itertools import dropwhile

from sluice.services.gateway.http import limits
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.inputs.sampling import check_ids
from sluice.services.gateway.text.served_model import ServedModel
from sluice.shared.protocol.messages import ThinkingBudget, TokenRules

MAX_BAD_WORD_TOKENS = 4096  # of all the words, in both their forms


async def token_rules(model: ServedModel, job: Job, caller: str) -> list[TokenRules]:
    """Return the rules for each of a job's prompts, or an empty list if it asks for none."""
    options = job.options
    has_budget = options.thinking_token_budget not in (None, -1) and job.thinking != "over"
    if not (options.allowed_token_ids or options.bad_words or has_budget):
        return []

    def prepare() -> list[TokenRules]:
        allowed, banned = tuple(set(options.allowed_token_ids or ())), _banned(model, job)
        check_ids(list(allowed), model.vocab_size, "allowed_token_ids")
        if allowed and {(token,) for token in allowed}.issubset(banned):
            raise ApiError("bad_words bans every token of allowed_token_ids.", "bad_words")
        if (size := job.choices * TokenRules(allowed, banned).size) > limits.MAX_SUBMITTED_TOKENS:
            raise ApiError(
                f"The choices have {size} tokens of allowed_token_ids and bad_words in all; "
                f"the most is {limits.MAX_SUBMITTED_TOKENS}. Split the request.",
                "n" if options.n > 1 else job.prompt_field,
            )
        budgets = _budgets(model, job) if has_budget else []
        rules = [TokenRules(allowed, banned, each) for each in budgets or [None] * len(job.prompts)]
        return rules if allowed or banned or budgets else []

    size = sum(map(len, options.bad_words)) + has_budget * sum(map(len, job.prompts))
    return await model.threads.run(caller, size, prepare)


def _banned(model: ServedModel, job: Job) -> tuple[tuple[int, ...], ...]:
    """The tokens of each bad word, as it is spelled with a space before it and without."""
    banned = set()
    for word in set(job.options.bad_words):
        for form in (word.lstrip(), " " + word.lstrip()) if word.strip() else (word,):
            tokens = model.encode(form, "bad_words", add_special_tokens=False)
            if not tokens:
                raise ApiError(f"bad_words holds {word!r}, which has no tokens.", "bad_words")
            if max(tokens) < model.vocab_size:  # else the model cannot write it
                banned.add(tuple(tokens))
    if (size := sum(map(len, banned))) > MAX_BAD_WORD_TOKENS:
        raise ApiError(
            f"bad_words has {size} tokens, with and without a leading space; "
            f"the most is {MAX_BAD_WORD_TOKENS}.",
            "bad_words",
        )
    return tuple(banned)


def _budgets(model: ServedModel, job: Job) -> list[ThinkingBudget | None]:
    """The budget after each prompt. There are none if the model does not reason."""
    if (form := model.chat.reasoning) is None:
        return []
    start, end = _marker(model, form.start), _marker(model, form.end)
    tokens = min(job.options.thinking_token_budget or 0, model.context_length)
    budgets: list[ThinkingBudget | None] = []
    for prompt in job.prompts:
        # A chat says where it stands, as a marker in a message opens nothing.
        spent = None if job.thinking == "possible" else _reasoning_so_far(prompt, start, end)
        if spent is None and job.thinking != "open":
            budgets.append(ThinkingBudget(tokens, start, end))
        else:
            budgets.append(ThinkingBudget(max(tokens - (spent or 0), 0), (), end))
    return budgets


def _marker(model: ServedModel, text: str) -> tuple[int, ...]:
    """A marker's tokens, without the space that SentencePiece may put first."""
    tokens = model.encode(text, "thinking_token_budget", add_special_tokens=False)
    check_ids(tokens, model.vocab_size, "thinking_token_budget")
    token_bytes = model.tokenizer.vocabulary.token_bytes
    return tuple(dropwhile(lambda token: token_bytes[token] == b" ", tokens))


def _reasoning_so_far(
    prompt: list[int], start: tuple[int, ...], end: tuple[int, ...]
) -> int | None:
    """How many tokens of reasoning a prompt ends with. None if it leaves no reasoning open."""
    text, opening, closing = ("".join(map(chr, ids)) for ids in (prompt, start, end))
    opened = text.rfind(opening)
    return len(prompt) - opened - len(start) if opened > text.rfind(closing) else None
