"""How much the worker is told to hold of grammars, and for whom."""

import pytest

from sluice.services.scheduler.attachments.index import AttachmentIndex
from sluice.services.scheduler.request import Request
from sluice.shared.protocol.attachments import Load, Loaded, Unload
from sluice.shared.protocol.messages import ChoiceParams, Submit
from tests.services.scheduler.world import capacity

MIB = 2**20
WIDE = 100_000  # characters of a schema of 2,000 fields, which compiles to about 5 MiB


class Stock:
    """An AttachmentIndex, and what a worker that compiles at once would hold."""

    def __init__(self, cpu_time=0.0):
        self.index, self.held, self.cpu_time = AttachmentIndex("i", capacity()), {}, cpu_time

    def hold(self, name, size=10, tenant="a"):
        params = ChoiceParams(9, grammar=str(name).ljust(size))
        request = Request(Submit(f"{tenant}{name}", "g", [5], params, tenant=tenant))
        self.index.add(request)
        return request

    def settle(self):
        while messages := self.index.take_orders():
            for message in messages:
                if isinstance(message, Load):
                    self.held[message.id] = message
                    self.index.see_loaded(Loaded("i", message.id, None, self.cpu_time))
                else:
                    assert message == Unload(message.id)
                    del self.held[message.id]


@pytest.mark.parametrize(
    ("size", "cpu_time", "tokens"),
    [(WIDE, 0, 0), (10, 0.13, 0), (10, 0, 320)],
    ids=["long", "short, but it expands", "its lexer has grown"],
)
def test_unused_grammars_are_bounded_in_bytes(size, cpu_time, tokens):
    stock = Stock(cpu_time)
    for name in range(30):
        request = stock.hold(name, size)
        stock.settle()
        request.tokens += [7] * tokens
        stock.index.remove(request)
    stock.settle()
    assert 4 < len(stock.held) <= 64 // 5 and request.grammar in stock.held


def test_grammars_in_use_are_bounded_and_block_no_small_one_and_no_other_tenant():
    stock = Stock()
    waiting = [stock.hold(name, WIDE) for name in range(200)]
    others = [stock.hold("small"), stock.hold("wide", WIDE, "b")]
    stock.settle()
    assert all(map(stock.index.is_ready, others))
    while waiting:
        assert len(stock.held) * 5 * MIB < (256 + 64 + 16) * MIB
        assert stock.index.is_ready(waiting[0])
        stock.index.remove(waiting.pop(0))
        stock.settle()


def test_a_queued_grammar_whose_caller_leaves_never_reaches_the_worker():
    stock = Stock()
    requests = [stock.hold(name, WIDE) for name in range(100)]
    first = stock.index.take_orders()
    for request in requests:
        stock.index.remove(request)
    assert len(first) == 16
    assert stock.index.take_orders() == [Unload(order.id) for order in first]


def test_tenants_share_no_copy():
    stock = Stock()
    first, second = (stock.hold("same", WIDE, tenant) for tenant in "ab")
    stock.settle()
    assert [stock.held[request.grammar].tenant for request in (first, second)] == ["a", "b"]
