"""Finds, in what a program said last, the one line that tells what went wrong."""

import re

_MAX_LENGTH = 300
_CLOSING_LINES = 20
_TRACEBACK = re.compile(r"^(?:Traceback|  \+ Exception Group Traceback) \(most recent call last\):$", re.MULTILINE)
_GROUP_MARGIN = re.compile(r"^ +(\| ?|\+-.*)", re.MULTILINE)
_EXCEPTION = re.compile(r"^(?:[\w.<>]+\.)?([A-Za-z_]\w*)(?:: ?|$)", re.MULTILINE)
# Lines with which TensorFlow, AutoGraph and Keras open a message before they come to the point.
_PREAMBLE = re.compile(
    r"Graph execution error:|Detected at node .*|in user code:|\d+ root error\(s\) found\.|<stack traces unavailable>"
    r"|Exception encountered when calling .*|Node: '.*'"
)
_DECORATION = re.compile(r"\x1b\[[\d;]*m|\{\{function_node \S+\}\} ?|^\(\d+\) [A-Z_]+: +| ?\[Op:\w+\]( name: .*)?")
# absl's line for a fatal error, in its two formats.
_FATAL = re.compile(r"^(?:F\d{4} |\S+ \S+: F )[^\]]*\] (.*)", re.MULTILINE)


def has_traceback(text: str) -> bool:
    return bool(_TRACEBACK.search(text))


def closing_traceback(log: str) -> str:
    """The last one, unless the program went on after it. Only TensorFlow's own messages run to many lines."""
    if not (starts := [found.start() for found in _TRACEBACK.finditer(log)]):
        return ""
    last = log[starts[-1] :]
    lines = [line for line in last.splitlines() if line[:1].strip()]
    return last if len(lines) <= _CLOSING_LINES or "errors_impl." in last else ""


def exception_in(text: str) -> str | None:
    """`Type: message`, of the last traceback."""
    last = _TRACEBACK.split(text)[-1]
    if " Exception Group Traceback " in text:
        last = _GROUP_MARGIN.sub("", last)
    if not (found := _EXCEPTION.search(last)):
        return None
    name, gist = found[1], _gist(last[found.end() :]).removeprefix(f"{found[1]}: ")
    return _shortened(f"{name}: {gist}" if gist else name)


def fatal_error_in(text: str) -> str | None:
    found = _FATAL.findall(text)
    return _shortened(found[-1]) if found else None


def _gist(message: str) -> str:
    kept: list[str] = []
    frame_indent = None
    for raw in message.splitlines():
        line, indent = _DECORATION.sub("", raw.strip()).strip(), len(raw) - len(raw.lstrip())
        if line.startswith('File "'):
            frame_indent = indent
        elif line and not _PREAMBLE.fullmatch(line) and (frame_indent is None or indent <= frame_indent):
            kept.append(line)
            if not line.endswith(":"):
                break
    return " ".join(kept)


def _shortened(line: str) -> str:
    return line if len(line) <= _MAX_LENGTH else line[: _MAX_LENGTH - 3] + "..."
