"""A real gateway's batches, over a scripted scheduler: deaths, passing failures, and turns."""

import contextlib
import itertools
from collections import Counter

import pytest
import sqlalchemy as sql
from msgspec.structs import replace

from sluice.services.gateway.batches.runner import MAX_RUNS
from sluice.services.gateway.db.engine import open_database
from sluice.services.gateway.db.schema import BATCHES
from sluice.services.gateway.tenants.key_store import KeyStore
from sluice.shared.protocol.messages import Output, Refusal
from sluice.shared.settings import Settings
from tests.mesh.tenants.support import Tenant, request_line
from tests.rig.reference import write_checkpoint
from tests.server import launched
from tests.services.gateway.stand_in import CAPACITY, Scheduler
from tests.support import free_port, running_redis, wait_for

FATAL = 99  # a prompt's only token


class Site:
    """A gateway that can be started again, on the same port and data folder."""

    def __init__(self, folder, redis_url, scheduler):
        self.folder, self.scheduler, self.port = folder, scheduler, free_port()
        self.model = write_checkpoint(folder / "model", 0)
        self.env = {"SLUICE_REDIS_URL": redis_url, "SLUICE_DATA_DIR": folder / "data"}
        self.env["SLUICE_FAILOVER_TIMEOUT"] = 0
        self.engine = open_database(Settings(model="unused", data_dir=folder / "data"))
        self.stack, self._names = contextlib.ExitStack(), itertools.count()

    def start(self):
        self.stack.close()
        with self.engine.begin() as connection:  # as if the leases' ten seconds had passed
            connection.execute(sql.update(BATCHES).values(held_until=1))
        gateway = launched("gateway", self.model, env=self.env, port=self.port)
        self.gateway = self.stack.enter_context(gateway)

    def has_died(self):
        return self.gateway.process.poll() is not None

    def new_key(self):
        return Tenant(self.gateway.url, KeyStore(self.engine).create(f"k{next(self._names)}")[1])


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with running_redis() as url, Scheduler(url) as scheduler:
        site = Site(tmp_path_factory.mktemp("site"), url, scheduler)
        with site.stack:
            site.start()
            yield site
        site.engine.dispose()


@pytest.fixture
def site(shared):
    shared.scheduler.reset()
    shared.gateway.wait_until_healthy()
    return shared


def lines_of(tokens, **fields):
    return [request_line(n, prompt=[token], **fields) for n, token in enumerate(tokens)]


def counts_of(batch):
    return batch.status, batch.request_counts.completed, batch.request_counts.failed


def test_a_line_that_kills_two_gateways_fails_and_the_lines_beside_it_complete(site):
    one, two, answer, deaths = site.new_key(), site.new_key(), site.scheduler.script, []
    site.scheduler.script = site.scheduler.accept
    guilty = one.start(lines_of([5, 6, FATAL, 7, *[8] * 60]))
    site.scheduler.submitted(4)
    innocent = two.start(lines_of([9] * 6))
    two.wait(innocent, lambda now: now.status == "in_progress")

    def script(submit):
        if submit.prompt != [FATAL]:
            return answer(submit)
        deaths.append(submit)
        site.gateway.process.kill()

    site.gateway.process.kill()
    site.scheduler.script = script
    site.start()
    wait_for(site.has_died, "the second death", 180)
    site.start()
    wait_for(lambda: site.gateway.is_healthy() or site.has_died(), "a third gateway", 180)
    guilty, innocent = one.wait(guilty), two.wait(innocent)
    assert (counts_of(guilty), counts_of(innocent)) == (("completed", 63, 1), ("completed", 6, 0))
    (failure,) = one.lines(guilty.error_file_id)
    assert (failure["custom_id"], failure["error"]["code"], len(deaths)) == ("2", "gateway_lost", 1)
    assert f"Line 3 of {guilty.id} has seen two gateways die" in site.gateway.log()


def test_a_line_that_fails_for_a_passing_cause_is_tried_again(site):
    scheduler, answer, tries = site.scheduler, site.scheduler.script, Counter()

    def script(submit):
        tries[token := submit.prompt[0]] += 1
        if tries[token] > 1 and token != 8:
            return answer(submit)
        if token == 5:
            refusal = Refusal(submit.request, "asleep", "The model is asleep.")
            return scheduler.send(submit, Output(refused=[refusal]))
        scheduler.accept(submit)
        if token == 6:
            return scheduler.emit(submit, 0, [], "abort")
        scheduler.emit(submit, 1, [100])  # as if Redis had lost the token before it

    scheduler.script, holder = script, site.new_key()
    batch = holder.wait(holder.start(lines_of([5, 6, 7, 8])))
    assert counts_of(batch) == ("completed", 3, 1) and tries == {5: 2, 6: 2, 7: 2, 8: 3}


def test_a_line_that_kills_two_workers_fails_however_slowly_they_come_back(site):
    scheduler, holder = site.scheduler, site.new_key()
    accepted = []
    scheduler.script = lambda submit: accepted.append(scheduler.accept(submit))
    batch = holder.start(lines_of([FATAL]))
    for death in (1, 2):
        wait_for(lambda count=death: len(accepted) >= count, "the line")
        wait_for(lambda: not scheduler.redis.keys("*inbox*"), "the gateway to hear of it")
        scheduler.status = replace(scheduler.status, ready=False, deaths=death, instance=f"{death}")
        wait_for(lambda: not site.gateway.is_healthy(), "the replica to be out")
        scheduler.status = replace(scheduler.status, ready=True)
    assert [error.code for error in holder.wait(batch, timeout=30).errors.data] == ["replica_lost"]


def test_a_batch_holds_no_more_choices_than_there_are_rows(site):
    scheduler, holder = site.scheduler, site.new_key()
    scheduler.script = scheduler.accept
    batch = holder.start(["bad", *lines_of([5] * 8, n=CAPACITY.max_rows)])
    scheduler.submitted(CAPACITY.max_rows)
    holder.wait(batch, lambda now: now.request_counts.failed)  # so the batch has had its time
    assert len(scheduler.submits) == CAPACITY.max_rows
    holder.wait(holder.openai.batches.cancel(batch.id))


def test_a_new_key_gets_its_turn_while_others_fill_every_run(site):
    scheduler, answer = site.scheduler, site.scheduler.script
    scheduler.script = scheduler.accept
    holders = [site.new_key() for _ in range(MAX_RUNS // 2)] * 2
    long = [(holder, holder.start(lines_of([5] * 5000))) for holder in holders]
    for holder, batch in long:
        holder.wait(batch, lambda now: now.status == "in_progress")
    late = site.new_key()
    batch = late.start(lines_of([6] * 3))
    late.wait(batch, lambda now: now.status == "in_progress", timeout=30)
    scheduler.script = answer
    for submit in scheduler.submits[: CAPACITY.max_rows]:
        scheduler.emit(submit, 0, [100], "length")
    assert counts_of(late.wait(batch)) == ("completed", 3, 0)
    prompts = [submit.prompt[0] for submit in scheduler.submits]
    assert prompts[:100].count(6) == 3
    with site.engine.begin() as connection:
        connection.execute(sql.update(BATCHES).values(status="cancelled", holder=None))


def test_a_deleted_file_has_left_the_disk_when_the_reply_comes(site):
    holder = site.new_key()
    holder.openai.files.delete(holder.upload(b"SECRET" * 2**19).id)
    assert not any(b"SECRET" in path.read_bytes() for path in (site.folder / "data").iterdir())
