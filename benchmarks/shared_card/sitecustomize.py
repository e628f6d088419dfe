"""With this folder on PYTHONPATH, a server's ranks share one card. That is for testing alone.

NCCL refuses two ranks on a card unless it takes them for two machines, and so does `sluice serve`
unless it sees no card to deal out.
"""

import os

from sluice.services.cli.serve import topology

os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_IB_DISABLE="1")
topology.visible_cards = list
