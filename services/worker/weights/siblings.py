"""Gets the committed weights from another replica on this machine, after a missed update.

The trainer's checkpoint may be long gone. The loader checks the digest, whoever made the copy.
"""

import os
import shutil
import uuid
from pathlib import Path

from sluice.shared.protocol.control import Weights


def link_sibling_copy(folder: Path, weights: Weights | None) -> None:
    """Hard-link a sibling's private copy into `folder`, unless that has one."""
    if weights is None or (folder / weights.digest).is_dir():
        return
    for theirs in folder.parent.glob(f"*/{weights.digest}"):
        unfinished = folder / f"unfinished-{uuid.uuid4().hex}"
        try:
            shutil.copytree(theirs, unfinished, copy_function=os.link)
            unfinished.rename(folder / weights.digest)
            return
        except OSError:  # its owner is replacing it
            shutil.rmtree(unfinished, ignore_errors=True)
