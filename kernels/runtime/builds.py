"""The NVIDIA cards of this machine, and the builds of Paddle and PyTorch that suit them.

scripts/install.py imports this before anything is installed, so it needs the standard library only.
"""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

OLDEST_CAPABILITY, BLACKWELL = (8, 0), (10, 0)
OLDEST_DRIVER = 525  # the first for CUDA 12, on which any 12.x build runs
BLACKWELL_DRIVER = 570
PCI_DEVICES, NVIDIA, DISPLAY_CLASS = Path("/sys/bus/pci/devices"), "0x10de", "0x03"
NO_DRIVER = (
    "There is an NVIDIA card, but no nvidia-smi. Install NVIDIA's driver, or give this container "
    "the card."
)


@dataclass(frozen=True)
class Card:
    """A card as nvidia-smi describes it."""

    name: str
    capability: tuple[int, ...]
    driver: int  # its branch, such as 580

    def __str__(self) -> str:
        capability = ".".join(map(str, self.capability))
        return f"{self.name} (compute capability {capability}, driver {self.driver})"


@dataclass(frozen=True)
class Build:
    """A framework, compiled for one version of CUDA."""

    name: str
    requirements: str  # its file in requirements/
    driver: int  # the oldest that it is chosen for...
    blackwell_driver: int | None  # ...and on Blackwell, if it has code for that

    @property
    def framework(self) -> str:
        return self.name.partition("-")[0]

    def suits(self, card: Card) -> bool:
        oldest = self.blackwell_driver if card.capability >= BLACKWELL else self.driver
        return oldest is not None and card.driver >= oldest


BUILDS = [  # the first that suits is the best
    Build("paddle-cu129", "gpu-paddle.txt", BLACKWELL_DRIVER, BLACKWELL_DRIVER),
    Build("paddle-cu126", "gpu-paddle-cu126.txt", OLDEST_DRIVER, None),
    Build("torch-cu130", "gpu-torch.txt", 580, 580),
    Build("torch-cu128", "gpu-torch-cu128.txt", OLDEST_DRIVER, BLACKWELL_DRIVER),
]


@dataclass(frozen=True)
class Survey:
    """The cards that Sluice can use and the builds that suit them all, or else why none can be."""

    cards: tuple[Card, ...] = ()
    builds: tuple[Build, ...] = ()
    obstacle: str = ""  # empty too if the machine has no card

    def advice(self) -> str:
        """Say how to put the card to work. It is empty if the machine has none."""
        if not self.builds:
            return self.obstacle
        best = {build.framework: build for build in reversed(self.builds)}
        named = [f"{b.name} (requirements/{b.requirements})" for b in reversed(best.values())]
        return (
            f"{self.cards[0]} takes the build {' or '.join(named)}. scripts/serve installs one, "
            "which SLUICE_BUILD can name, and docs/install.md has the commands to do it by hand."
        )


def survey_cards() -> Survey:
    """Ask nvidia-smi for the cards, and match the builds to them."""
    if not shutil.which("nvidia-smi"):
        return Survey(obstacle=NO_DRIVER if _is_card_on_pci() else "")
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return Survey(obstacle="CUDA_VISIBLE_DEVICES hides every card.")
    try:
        found = _list_cards()
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        fix = f"Sluice needs a working NVIDIA driver, {OLDEST_DRIVER} or newer."
        return Survey(obstacle=f"nvidia-smi lists no card: {str(error).rstrip('.')}. {fix}")
    cards = tuple(card for card in found if card.capability >= OLDEST_CAPABILITY)
    if not cards:
        return Survey(obstacle=f"{found[0]} is too old: the kernels need compute capability 8.0.")
    if builds := tuple(build for build in BUILDS if all(map(build.suits, cards))):
        return Survey(cards, builds)
    newest = max(cards, key=lambda card: card.capability)
    wanted = BLACKWELL_DRIVER if newest.capability >= BLACKWELL else OLDEST_DRIVER
    return Survey(obstacle=f"The driver of {newest} is too old. Install {wanted} or newer.")


def _list_cards() -> list[Card]:
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    reply = subprocess.run(query, capture_output=True, text=True, errors="replace", timeout=60)
    rows = [line.rsplit(",", 2) for line in reply.stdout.splitlines() if line.count(",") >= 2]
    if reply.returncode or not rows:  # as from a driver before 510, which has no compute_cap
        raise ValueError(" ".join((reply.stdout + reply.stderr).split()) or "it says nothing")
    return [
        Card(name.strip(), tuple(map(int, capability.split("."))), int(driver.partition(".")[0]))
        for name, capability, driver in rows
    ]


def _is_card_on_pci() -> bool:
    return any(
        vendor.read_text().strip() == NVIDIA
        and vendor.with_name("class").read_text().startswith(DISPLAY_CLASS)
        for vendor in PCI_DEVICES.glob("*/vendor")
    )
