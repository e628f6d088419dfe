"""The real worker, whose steps take the seconds that the fault `step` gives."""

import json
import os
import time
from pathlib import Path

from sluice.services.cli.main import main
from sluice.services.worker.step.runner import ModelRunner

FAULTS = Path(os.environ["SLUICE_DATA_DIR"], "faults.json")
real_collect = ModelRunner.collect


def collect(self, launched):
    time.sleep(json.loads(FAULTS.read_text()).get("step", 0))
    return real_collect(self, launched)


ModelRunner.collect = collect
main()
