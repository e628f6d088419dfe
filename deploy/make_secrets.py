"""Make the stack's passwords and keys.

With FOLDER, write each service's own below it, and keep those that are already there. Without,
print new ones as NAME=VALUE lines, for a Kubernetes secret.
"""

import argparse
import secrets
from pathlib import Path


def new() -> str:
    return secrets.token_hex(24)  # which needs no quoting in a URL, a shell or redis.conf


def kept(path: Path) -> str:
    if not path.exists():
        write(path, new())
    return path.read_text().strip()


def write(path: Path, text: str) -> None:
    """Whole or not at all. Any user may read it: its volume goes to one service alone."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".new")
    draft.write_text(text)
    draft.chmod(0o644)
    draft.replace(path)


def lines(variables: dict[str, str]) -> str:
    return "".join(f"{name}={value}\n" for name, value in variables.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, metavar="FOLDER")
    parser.add_argument("--redis", default="redis:6379", metavar="HOST:PORT")
    parser.add_argument("--postgres", default="postgres:5432", metavar="HOST:PORT")
    options = parser.parse_args()

    def secret(name: str) -> str:
        return kept(options.folder / name) if options.folder else new()

    redis, postgres, grafana = (secret(f"{s}/password") for s in ("redis", "postgres", "grafana"))
    sluice = {
        "SLUICE_REDIS_URL": f"redis://:{redis}@{options.redis}/0",
        "SLUICE_DATABASE_URL": f"postgresql://sluice:{postgres}@{options.postgres}/sluice",
        "SLUICE_ADMIN_KEY": secret("sluice/admin-key"),
        "SLUICE_API_KEY": secret("sluice/api-key"),
    }
    if options.folder:
        write(options.folder / "sluice/env", lines(sluice))
        write(options.folder / "redis/redis.conf", f"requirepass {redis}\n")
    else:
        others = {"REDIS_PASSWORD": redis, "POSTGRES_PASSWORD": postgres}
        print(lines(sluice | others | {"GRAFANA_PASSWORD": grafana}), end="")


if __name__ == "__main__":
    main()
