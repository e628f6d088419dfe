"""The real transfer service or scheduler, with faults that a test sets in the data folder.

hold        kinds of transfer that stop once they are past the gate, until this is taken back
hold_early  kinds that stop before the gate
delay       the most seconds that each copy is put off by
repeat      the share of tasks that are sent through Celery again, a little later
drop        kinds that vanish, as if the broker had lost them
impatient   transfers get only the default time, from when this is set or they are issued
quiet       keep no journal
"""

import json
import os
import random
import threading
import time
from pathlib import Path

import msgspec

from sluice.services.cache_transfer.mover import BlockMover
from sluice.services.cache_transfer.tasks import TransferTasks
from sluice.services.cli.main import main
from sluice.services.scheduler.cache.transfers import Transfers
from sluice.shared.bus.celery import TRANSFER_TASK, celery_app
from sluice.shared.protocol.transfers import PATIENCE_SECONDS

FOLDER = Path(os.environ["SLUICE_DATA_DIR"])
APP = celery_app(os.environ["SLUICE_REDIS_URL"], "0")
DICE = random.Random(0)
real_run, real_move, real_tick = TransferTasks.run, BlockMover.move, Transfers.tick


def fault(name, default=()):
    return json.loads((FOLDER / "faults.json").read_text()).get(name, default)


def note(event, transfer):
    if fault("quiet"):
        return
    with (FOLDER / "transfers.jsonl").open("ab") as journal:
        journal.write(msgspec.json.encode([event, transfer]) + b"\n")


def hold(name, transfer):
    while transfer.kind in fault(name):
        time.sleep(0.01)


def run(self, transfer):
    note("delivered", transfer)
    if DICE.random() < fault("repeat", 0):
        arguments = [TRANSFER_TASK, [msgspec.json.encode(transfer).decode()]]
        threading.Timer(DICE.random() ** 2 / 4, APP.send_task, arguments).start()
    hold("hold_early", transfer)
    if transfer.kind not in fault("drop"):
        real_run(self, transfer)
        note("ended", transfer)


def move(self, transfer):
    note("entered", transfer)
    hold("hold", transfer)
    time.sleep(DICE.random() * fault("delay", 0))
    return real_move(self, transfer)


def tick(self, now):
    if self.pending and fault("impatient"):
        for pending in self.pending.values():
            pending.deadline = min(pending.deadline, now + PATIENCE_SECONDS)
    real_tick(self, now)


TransferTasks.run, BlockMover.move, Transfers.tick = run, move, tick
main()
