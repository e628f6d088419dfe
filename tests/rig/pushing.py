"""Pushes for the soak and chaos runs, by trainers that are killed or stopped at each stage in turn.

Each trainer is a process, forked from one that has imported PyTorch.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import Counter
from itertools import cycle

from tests.mesh.pushes.socket_nccl import build_socket_nccl

STAGES = ("joining", "joined", "announced", "halfway", "sent", "committing", "anywhere")
PROTOCOLS = ("sglang", "sglang-flat", "vllm")
PUSH_TIMEOUT = 60
REFUSED = 3  # a trainer's exit status
# A trainer runs its parent's main module again, so what that imports is loaded before the fork too.
PRELOADED = ["tests.mesh.pushes.trainer", "safetensors.torch", "tests.rig.mesh", __name__]


class Trainers:
    """Make this before the server starts, which needs the variables that it sets."""

    def __init__(self, folder, dice):
        self.dice, self.library = dice, build_socket_nccl(folder)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        paths = [str(folder), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(paths)
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(PRELOADED)
        self.stages, self.protocol = cycle(STAGES), PROTOCOLS[0]
        self.counts, self.stopped = Counter(), []
        self.none_is_joining = threading.Event()
        self.none_is_joining.set()

    def fail(self, url, checkpoint, version):
        """Start a push, and end its trainer at the next stage. A late end lets it commit."""
        stage, stalls = next(self.stages), self.dice.random() < 0.25
        fault = stage, signal.SIGSTOP if stalls else signal.SIGKILL, self.dice.random() < 0.5
        process, reached = self._start(url, checkpoint, version, fault)
        if reached and stage == "anywhere":
            time.sleep(self.dice.uniform(0, 0.3))
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, fault[1])
        self.stopped.append(process)
        if reached:
            self.counts[f"trainers_{'stopped' if stalls else 'killed'}_{stage}"] += 1
        return reached

    def push(self, url, checkpoint, version, meanwhile=None):
        """Return whether the server took a push. `meanwhile` is called at one of its stages."""
        fault = self.dice.choice(STAGES[2:-1]) if meanwhile else None, 0, self.dice.random() < 0.5
        process, reached = self._start(url, checkpoint, version, fault)
        if reached and meanwhile:
            meanwhile()
        process.join(PUSH_TIMEOUT + 30)
        is_taken = process.exitcode == 0
        self.stopped.append(process)
        self.end_all()
        if is_taken:  # only now, as a join replaces just the group of its own name
            self.protocol = self.dice.choice(PROTOCOLS)
        self.counts["pushes" if is_taken else "pushes_refused"] += 1
        return is_taken

    def end_all(self):
        while self.stopped:
            (process := self.stopped.pop()).kill()
            process.join()

    def _start(self, url, checkpoint, version, fault):
        """Return a trainer once it has come to the fault's stage or ended, and whether it came."""
        ours, theirs = self.context.Pipe(duplex=False)
        arguments = url, self.protocol, self.library, checkpoint, version, theirs, *fault
        (process := self.context.Process(target=_train, args=arguments, daemon=True)).start()
        theirs.close()
        self.none_is_joining.clear()
        with ours, contextlib.suppress(EOFError):
            while ours.poll(PUSH_TIMEOUT + 30):
                self.none_is_joining.set()
                if ours.recv() == "reached":
                    return process, True
        self.none_is_joining.set()
        return process, False


def _train(url, protocol, library, checkpoint, version, pipe, stage, number, in_last_bucket):
    from tests.mesh.pushes.trainer import Refused, Trainer, read_tensors

    # A bucket of one broadcast has no halfway, so its end stands in.
    moments = {"anywhere": ["joined"], "halfway": ["halfway", "sent"]}.get(stage, [stage])
    is_due = not (in_last_bucket and protocol != "vllm" and stage in STAGES[2:5])

    def at_stage(now):
        nonlocal is_due
        is_due |= now == "committing"
        if now == "joined" and not pipe.closed:
            pipe.send(now)
        if is_due and not pipe.closed and now in moments:
            pipe.send("reached")
            pipe.close()
            if stage != "anywhere":
                os.kill(os.getpid(), number)

    try:
        with Trainer(url, protocol, nccl=library, at_stage=at_stage) as trainer:
            trainer.push(read_tensors(checkpoint), version)
    except (Refused, RuntimeError, AssertionError) as error:  # the last two are of the wire
        print(f"{version} over {protocol}: {error!r:.300}", file=sys.stderr, flush=True)
        os._exit(REFUSED)
    os._exit(0)
