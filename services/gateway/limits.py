"""What a request may hold. docs/api.md states each of these."""

MAX_BODY_BYTES = 8 * 2**20
MAX_NESTING = 64
MAX_PROMPTS = 2048
MAX_N = 1024
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 256
MAX_NAME_LENGTH = 1024  # of a salt or a request id
MAX_TOOLS = 1024
MAX_SPEECH_CHARACTERS = 4096
MAX_TEMPERATURE = 1e6  # far past any use, and with its inverse well inside float32
MIN_REPETITION_PENALTY, MAX_REPETITION_PENALTY = 1e-6, 1e6  # likewise

# Each choice goes to the scheduler with its own copy of the prompt and of the grammar.
MAX_CHOICES = 4096
MAX_SUBMITTED_TOKENS = 2**22
MAX_SUBMITTED_GRAMMAR = 2**25

MAX_GRAMMAR_BYTES = 2**20
GRAMMAR_CPU_SECONDS = 10
GRAMMAR_MEMORY_BYTES = 4 * 2**30
