"""An `LLM` leaves no process and no file behind, however its program ends."""

import os
import subprocess
import sys

import psutil
import pytest

from tests.support import kill, still_running, wait_for
from tests.tiny_models import write_tiny_model

# It starts the LLM in a thread that ends. One fork exits, and another outlives the program.
PROGRAM = """
import os, sys, time
from concurrent.futures import ThreadPoolExecutor
from sluice import LLM, SamplingParams

with ThreadPoolExecutor() as threads:
    llm = threads.submit(LLM, sys.argv[1], device="cpu", num_device_blocks=512).result()
if not os.fork():
    sys.exit()
os.wait()
if not (fork := os.fork()):
    time.sleep(300)
    os._exit(0)
results = llm.generate([[5, n] for n in range(int(sys.argv[2]))], SamplingParams(n=8, max_tokens=1))
print(fork, sum(len(result.outputs) for result in results), flush=True)
input()
llm.close()
print("closed", flush=True)
input()
"""


# 600 prompts of 8 choices are more than the queue holds.
@pytest.mark.parametrize(("ending", "prompts"), [("close", 600), ("SIGKILL", 1)])
def test_nothing_is_left(ending, prompts, tmp_path, tmp_path_factory):
    model, scratch = write_tiny_model("llama", tmp_path / "model"), tmp_path_factory.mktemp("s")
    # A deployment's variable, which the LLM must not follow.
    env = os.environ | {"TMPDIR": str(scratch), "SLUICE_REDIS_URL": "unix:///absent"}
    command = [sys.executable, "-P", "-c", PROGRAM, model, str(prompts)]
    pipe, started = subprocess.PIPE, []
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True) as program:
        try:
            fork, outputs = map(int, program.stdout.readline().split())
            started = psutil.Process(program.pid).children(recursive=True)
            services = [process for process in started if process.pid != fork]
            assert outputs == 8 * prompts
            assert len(services) >= 6
            assert list(scratch.glob("sluice-*"))
            if ending == "close":
                print(file=program.stdin, flush=True)
                assert program.stdout.readline() == "closed\n"
            else:
                program.kill()
            wait_for(lambda: not still_running(services), "every service to end")
            assert not list(scratch.glob("sluice-*"))
        finally:
            program.kill()
            kill(*started)
