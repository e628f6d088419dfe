"""The ids of files and batches. They sort by age, so a page can start after a deleted one."""

import re
import secrets
import time

FILE, BATCH = "file-", "batch_"


def new_id(prefix: str) -> str:
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def is_id(text: str, prefix: str) -> bool:
    return bool(re.fullmatch(prefix + "[0-9a-f]{32}", text))
