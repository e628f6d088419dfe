"""A transfer service whose tasks enter the gate, copy and answer only when a test says so."""

from sluice.shared.process import Process
from sluice.shared.protocol.transfers import Transferred, TransferStatus


class FakeTransfers:
    def __init__(self, world, slots, store):
        self.world, self.slots, self.store = world, slots, store
        self.queue, self.running, self.done = [], [], []
        self.host = {}
        self.status = TransferStatus(Process(1, "", ""), store is not None)
        self.peer = None  # the World whose pool it may pull from
        self._memory = None

    def follow(self):
        """Take the scheduler's assignment, unless a task still has the last pool."""
        world, old = self.world, self.status
        assignment = world.replica.status().transfers.assignment
        pool = assignment.pool and assignment.pool.id
        if not self.slots or assignment.id == old.assignment or (self.running and pool != old.pool):
            return False
        if pool != old.pool:
            mapped = assignment.pool and assignment.pool == world.worker.pool
            self._memory, pool = (world.worker.memory, pool) if mapped else (None, None)
        if assignment.purge:
            self.store.clear()
        self.status = TransferStatus(old.process, old.has_store, assignment.id, pool, self.slots, 1)
        world.replica.transfers.see_service(self.status)
        world.flush()
        return True

    def enter(self, index=0):
        if index < len(self.queue):
            transfer, control = self.queue.pop(index), self.world.control
            ours = (transfer.pool, transfer.holder) == (self.status.pool, self.status.process)
            if ours and control.gate_is_open and transfer.epoch == control.epoch:
                self.running.append(transfer)
            else:
                self._answer(transfer, "skipped")

    def copy(self, index=0):
        if index < len(self.running):
            transfer = self.running.pop(index)
            self.done.append(transfer)
            found = [index for index, key in enumerate(transfer.samples) if key in self.store]
            self._answer(transfer, "done", self._move(transfer), found)

    def fail(self, index=0):
        """Fail a running transfer. It leaves rubbish wherever it was to write."""
        if index < len(self.running):
            transfer = self.running.pop(index)
            if transfer.kind in ("load", "pull", "import"):
                self._memory.update({(block, 0): "rubbish" for block in transfer.blocks})
            elif transfer.kind != "write":
                self.host.update({slot: ["rubbish"] for slot in transfer.slots})
            self._answer(transfer, "failed")

    def replace_service(self):
        while self.running:
            self.fail()
        process = Process(self.status.process.pid + 1, "", "")
        self.host, self.status = {}, TransferStatus(process, self.store is not None)
        self.follow()

    def do_everything(self):
        """Run every queued transfer to its end. Return whether there was anything to do."""
        busy = bool(self.queue or self.running)
        while self.queue:
            self.enter()
        while self.running:
            self.copy()
        return self.follow() or busy

    def _answer(self, transfer, outcome, count=0, found=()):
        self.world.to_scheduler += [
            Transferred(transfer.ticket, outcome, count, 0, list(found))
        ] * 2

    def _move(self, transfer):
        size = self.world.worker.capacity.block_size
        for index, key in enumerate(transfer.keys):
            if transfer.kind in ("probe", "read", "import") and key not in self.store:
                return index
            if transfer.kind == "probe":
                continue
            if transfer.kind in ("pull", "export", "import"):
                self._hand_over(transfer, index, range(size))
                continue
            slot = transfer.slots[index]
            assert 1 <= slot <= self.slots
            if transfer.kind == "save":
                self.host[slot] = [
                    self._memory.get((transfer.blocks[index], n)) for n in range(size)
                ]
            elif transfer.kind == "load":
                for offset, kv in enumerate(self.host[slot]):
                    self._memory[transfer.blocks[index], offset] = kv
            elif transfer.kind == "write":
                self.store[key] = self.host[slot]
            else:
                self.host[slot] = self.store[key]
        return len(transfer.keys)

    def _hand_over(self, transfer, index, offsets):
        """A pull reads the other worker's memory as it is now, whatever has become of the offer."""
        key, block = transfer.keys[index], transfer.blocks[index]
        if transfer.kind == "export":
            self.store[key] = [self._memory.get((block, n)) for n in offsets]
            return
        for n in offsets:
            if transfer.kind == "pull":
                pool, blocks = transfer.source
                self._memory[block, n] = self.peer.pools[pool.id].get((blocks[index], n))
            else:
                self._memory[block, n] = self.store[key][n]
