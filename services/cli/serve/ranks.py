"""The processes of a worker with --tensor-parallel-size. Rank 0 starts the others as its children.

None can go on alone, so all end when one does, and whatever started the worker starts it again.
"""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator
from threading import Lock, Thread

from sluice.services.cli.serve.children import Child, Children
from sluice.services.cli.serve.topology import CARDS, cards_of_replicas, service, starting_with
from sluice.services.worker.tensor_parallel.group import RankGroup, RankSockets
from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings

GRACE_SECONDS = 2  # for the end of a rank to be seen, after a collective with it has failed


@contextlib.contextmanager
def leading(settings: Settings, report: Callable[[str], None]) -> Iterator[RankGroup]:
    """Start the other ranks, and yield rank 0's group. If one ends, report why and exit."""
    size, ending = settings.tensor_parallel_size, Lock()
    (cards,), cores = cards_of_replicas(settings, 1), _cores_of_ranks(size)

    def exit_with_rank(rank: int, child: Child) -> None:
        child.process.wait()
        if ending.acquire(blocking=False):
            for other in children.started:
                other.process.kill()
                other.process.wait()
            problem = child.why_it_ended()
            report(problem if child.last_words() else f"Rank {rank} has ended. {problem}")
            os._exit(1)  # an orderly exit would wait for the collective

    with Children() as children:
        links = []
        for rank in range(1, size):
            pairs = [socket.socketpair() for _ in RankSockets._fields]
            theirs = [end.fileno() for _, end in pairs]
            flags = f"--rank={rank}", f"--link-fds={','.join(map(str, theirs))}"
            # Its own card is the first. NCCL copies directly only between cards that it sees.
            seen = {CARDS: starting_with([cards[rank]], cards)} if cards else {}
            supervised = service(
                children, "worker", settings, None, *flags, variables=seen, keep=theirs
            )
            supervised.cores = None if cards else cores[rank]
            supervised.start()
            Thread(target=exit_with_rank, args=[rank, supervised.child], daemon=True).start()
            links.append(RankSockets.over([end.detach() for end, _ in pairs]))
            for _, end in pairs:
                end.close()
        if not cards and (own := cores[0]):
            os.sched_setaffinity(0, own)
        try:
            yield RankGroup(0, size, links)
        except Exception as error:
            if not isinstance(error, SluiceError):
                time.sleep(GRACE_SECONDS)
            raise
        finally:
            ending.acquire()


def following(settings: Settings, rank: int, link_fds: str) -> RankGroup:
    """Join the group as a rank above 0, over the sockets that rank 0 passed down."""
    link = RankSockets.over([int(number) for number in link_fds.split(",")])
    return RankGroup(rank, settings.tensor_parallel_size, [link])


def _cores_of_ranks(size: int) -> list[set[int] | None]:
    """Split the cores equally among ranks, as a matmul's rounding may follow its threads."""
    if not hasattr(os, "sched_getaffinity"):
        return [None] * size
    cores = sorted(os.sched_getaffinity(0))
    each = max(1, len(cores) // size)
    return [{cores[(rank * each + n) % len(cores)] for n in range(each)} for rank in range(size)]
