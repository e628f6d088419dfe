"""What a request, a connection and all of them together may hold. docs/api.md states each."""

MAX_BODY_BYTES = 8 * 2**20
MAX_GZIP_MEMBERS = 16
MAX_NESTING = 64
MAX_PROMPTS = 2048
MAX_N = 1024
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 256
MAX_NAME_LENGTH = 1024  # of a salt or a request id
MAX_TOOLS = 1024
MAX_MESSAGES = 2**15
MAX_CONTROL_TOKENS = 2**19  # in a chat whose users or tools typed some
TEMPLATE_CPU_SECONDS = 5
MAX_INDENTED_JSON = 2**24  # characters that a chat template may make with tojson(indent)
MAX_TEXT_TOKENS = 2**21  # of a text that is tokenized whole, if only to be counted or truncated
MAX_DETOKENIZED_BYTES = 2**24
MAX_SPEECH_CHARACTERS = 4096
MAX_TEMPERATURE = 1e6  # far past any use, and with its inverse well inside float32
MIN_REPETITION_PENALTY, MAX_REPETITION_PENALTY = 1e-6, 1e6  # likewise

# Each choice goes to the scheduler with its own copy of the prompt and of the grammar.
MAX_CHOICES = 4096
MAX_SUBMITTED_TOKENS = 2**22
MAX_SUBMITTED_GRAMMAR = 2**25

# What one request may make the gateway hold and write: see generation/footprint.py.
MAX_REQUEST_BYTES = 240 * 2**20
MAX_PROMPT_LOGPROBS = 2**22  # in a reply, over all choices and with the top ones
MAX_ECHOED_CHARACTERS = 2**25
MAX_BATCH_REPLY_BYTES = 48 * 2**20

# Images. docs/images.md states each.
MAX_BODY_BYTES_WITH_IMAGES = 32 * 2**20  # in place of MAX_BODY_BYTES, if the model takes them
MAX_IMAGE_BYTES = 20 * 2**20  # of a file
MAX_IMAGE_PIXELS = 2**26
MAX_IMAGE_SIDE = 2**16 - 1
MAX_JPEG_SCANS = 512  # each is a pass over the picture. Encoders write about ten
MAX_REQUEST_PIXELS = 2**30
MAX_RESIZED_BYTES = 192 * 2**20  # of a request
MAX_PNG_CHUNKS = 2**17  # twice what one for each row of the tallest would be
MAX_IMAGE_URL_LENGTH = 2**13
MAX_IMAGE_REDIRECTS = 5
IMAGE_FETCH_SECONDS = 10

MAX_GRAMMAR_BYTES = 2**20
GRAMMAR_CPU_SECONDS = 10
GRAMMAR_MEMORY_BYTES = 4 * 2**30

# A connection: see connections.py.
MAX_HEADER_BYTES = 2**16  # a request's line and headers; also what stands between two chunks
MAX_HEADERS = 256
FREE_BLANK_LINES, BYTES_A_BLANK_LINE = 1024, 32  # in a chunked body: each costs a call to parse
MAX_UPLOAD_BODY_BYTES = 2**28  # of any body, even one that is refused and only thrown away
IDLE_SECONDS = 75  # longer than clients and proxies keep an idle connection, so they close it
HEADER_SECONDS = 20
BODY_SECONDS = 30  # how far a body may fall behind MIN_BODY_RATE
MIN_BODY_RATE = 1024  # bytes a second
SILENCE_SECONDS = 15  # of a stream, until it gets a comment line
SEND_SECONDS = 60  # for which a client may take nothing of a whole reply

# All the connections of a gateway.
MAX_CONNECTIONS = 2**15
MAX_BUFFERED_BYTES = 128 * 2**20  # of requests that are still arriving, and replies that are unread
MIN_MEMORY_BUDGET = 512 * 2**20  # for the requests that have been read: see budgets.py
MEMORY_BUDGET_SHARE = 1 / 16  # of the machine's memory, where that is more
