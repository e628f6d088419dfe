"""Keys and batches as an operator and a client use them."""

import json
import subprocess

import httpx
import openai

from tests.server import SLUICE, environment
from tests.support import wait_for

COMPLETIONS = "/v1/completions"
ENDED = ("completed", "failed", "expired", "cancelled")


def sluice_keys(*arguments, env=None, status=0):
    command = [*SLUICE, "keys", *map(str, arguments)]
    result = subprocess.run(command, env=environment(env), capture_output=True, text=True)
    assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
    return result


def request_line(name, url=COMPLETIONS, **body):
    return json.dumps({"custom_id": str(name), "method": "POST", "url": url, "body": body})


class Tenant:
    def __init__(self, url, key=None):
        self.key = key
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "unused", max_retries=0)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)

    def complete(self, **fields):
        return self.http.post(COMPLETIONS, json={"prompt": [5, 6], "max_tokens": 2} | fields)

    def cached(self, prompt, **fields):
        usage = self.complete(prompt=prompt, **fields).raise_for_status().json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def upload(self, content, name="requests.jsonl", **options):
        content = "\n".join(content).encode() if isinstance(content, list) else content
        return self.openai.files.create(file=(name, content), purpose="batch", **options)

    def start(self, content, endpoint=COMPLETIONS, **options):
        return self.openai.batches.create(
            input_file_id=self.upload(content).id,
            endpoint=endpoint,
            completion_window="24h",
            **options,
        )

    def wait(self, batch, until=lambda batch: batch.status in ENDED, timeout=120):
        def reached():
            now = self.openai.batches.retrieve(batch.id)
            return until(now) and now

        return wait_for(reached, f"{batch.id}", timeout)

    def wait_for_answers(self, batch, count, timeout=120):
        return self.wait(batch, lambda now: now.request_counts.completed >= count, timeout)

    def lines(self, file_id):
        text = self.openai.files.content(file_id).text if file_id else ""
        return [json.loads(line) for line in text.splitlines()]


def usage_of(replies):
    """Sum the replies' usage, as a row of `sluice keys usage` has it."""
    usages = [reply["usage"] for reply in replies]
    sums = {name: sum(u[name] for u in usages) for name in ("prompt_tokens", "completion_tokens")}
    cached = sum(u["prompt_tokens_details"]["cached_tokens"] for u in usages)
    return sums | {"requests": len(usages), "cached_tokens": cached}


def total_of(rows):
    """Sum rows of usage over days, as a test may run at midnight."""
    return {name: sum(row[name] for row in rows) for name in usage_of([])}
