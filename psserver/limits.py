"""Every fixed limit on what a peer may ask for, or a file may hold. docs/guarantees.md explains them."""

MIB = 1 << 20

FRAME_BYTES = 16_384_000  # the Apache libraries' default
UNAUTHENTICATED_FRAME_BYTES = 1024
PIECE_BYTES = 8 * MIB
NESTING = 16
MESSAGE_VALUES = 200_000
MESSAGE_TEXT_BYTES = 2 * MIB
TENSORS = 20_000
DIMENSIONS = 16
NAME_CHARACTERS = 200
LEASES_PER_SESSION = 4
LEASES_IN_ROUNDS = 256
ATTACHMENTS = 10_000
SESSIONS = 4096
ROWS = 500_000
SHARDS = 256

PREDICT_ROWS = 65_536
PREDICT_BYTES = 256 * MIB
PREDICT_TEXTS = 2_000_000
PREDICT_QUEUE = 256
HTTP_BODY_BYTES = 64 * MIB
# Parsed, a value of JSON takes about 50 bytes. A body may hold so many, or one for so many of its bytes.
HTTP_VALUES, HTTP_BYTES_A_VALUE = 4_000_000, 8
HTTP_HEAD_BYTES = 1 << 16
HTTP_CONNECTIONS = 1024
HTTP_SECONDS = 10.0  # for a request's head, and again for its first MiB
HTTP_IDLE_SECONDS = 75.0  # between requests; load balancers count on 60
EVENT_QUEUE = 4096

SPEC_BYTES = MIB
SPEC_VALUES = 100_000  # with its aliases expanded
TOKEN_BYTES = 4096
LINE_BYTES = 32 * MIB
UNPACKED_BYTES, UNPACKED_RATIO = 256 * MIB, 200  # a compressed file may pass either, but not both
SPARSE_FEATURES = 1 << 27

PARK_SECONDS = 1.0
DEPOSIT_SECONDS = 300.0
COLLECT_SECONDS = 60.0
