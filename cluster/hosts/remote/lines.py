"""Messages between the owner and an agent, over the agent's stdin and stdout.

Each is one line of text with a marker, so it survives srun's line buffering and whatever a login script prints.
"""

import base64
import pickle
import threading
from collections.abc import Iterator
from typing import IO, Any

BEAT_SECONDS = 1.0
_MARKER = b"@tfcluster "


class Lines:
    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._lock = threading.Lock()

    def send(self, *message: object) -> None:
        line = b"\n" + _MARKER + base64.b64encode(pickle.dumps(message, protocol=5)) + b"\n"
        with self._lock:
            self._outgoing.write(line)
            self._outgoing.flush()

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        for line in self._incoming:
            if line.startswith(_MARKER) and line.endswith(b"\n"):
                yield pickle.loads(base64.b64decode(line.removeprefix(_MARKER)))
