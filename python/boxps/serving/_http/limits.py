"""What a client may take of the server's memory and time."""

from boxps.serving import _wire

MAX_HEAD_BYTES = 16 << 10
MAX_BODY_BYTES = _wire.MAX_REQUEST_BYTES
# All bodies that are being read or scored, and the replies that are being sent.
MAX_HELD_BYTES = 256 << 20

MAX_CONNECTIONS = 1024
# Beyond that limit: each lasts for one health check, or one refusal.
SPARE_CONNECTIONS = 64
MAX_PIPELINED = 16

# No request joins the queue for a thread if it is this long, or its first has waited this long.
MAX_WAITING = 256
MAX_WAIT_SECONDS = 2.0

# For a TLS handshake, for the first byte, for a whole head, and for a pause in a body or a reply.
SLOW_SECONDS = 10.0
MIN_BYTES_PER_SECOND = 64 << 10
# A load balancer should be the one to close an idle connection, and most do so after a minute.
IDLE_SECONDS = 75.0
# For a refused client to finish sending, and read why.
LINGER_SECONDS = 2.0
