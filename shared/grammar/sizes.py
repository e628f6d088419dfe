"""What a compiled grammar costs, as measured estimates: llguidance reports no sizes."""

LARGE_GRAMMAR = 2**15  # characters; from here on a grammar takes tens of ms, and MiB, to compile

BASE_BYTES = 2**17
BYTES_A_CHARACTER = 60
BYTES_A_CPU_SECOND = 40 * 2**20


def compiled_bytes(text: str, cpu_time: float = 0.0) -> int:
    """Estimate a compiled grammar's memory.

    A short text can expand to a large grammar, which shows in the time that it took to compile.
    """
    return BASE_BYTES + max(len(text) * BYTES_A_CHARACTER, int(cpu_time * BYTES_A_CPU_SECOND))
