import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.control.programs.error_text import exception_in, fatal_error_in


def text_of(error, cause=None):
    try:
        raise error from cause
    except BaseException as raised:
        return "".join(traceback.format_exception(raised))


@pytest.mark.parametrize(
    ("error", "wanted"),
    [
        (ValueError("first\nhint: second"), "ValueError: first"),
        (AssertionError(), "AssertionError"),
        (ValueError("\n\nlate start"), "ValueError: late start"),
        (ValueError("These are missing:\n  a, b\nSee the manual"), "ValueError: These are missing: a, b"),
        (SyntaxError("bad", ("f.py", 1, 2, "x y")), "SyntaxError: bad"),
        (ExceptionGroup("two failed", [KeyError(1)]), "ExceptionGroup: two failed (1 sub-exception)"),
        (
            TypeError(
                'in user code:\n\n    File "f.py", line 2, in f  *\n        return g(x)\n\n    TypeError: no g\n'
            ),
            "TypeError: no g",
        ),
        (
            ValueError("Exception encountered when calling Dense.call().\n\n\x1b[1mwrong rank\x1b[0m\n\nArguments:"),
            "ValueError: wrong rank",
        ),
        (
            OSError("Graph execution error:\n\n2 root error(s) found.\n  (0) NOT_FOUND:  gone\n\t [[a]]"),
            "OSError: gone",
        ),
    ],
)
def test_the_line_that_tells(error, wanted):
    assert exception_in("a line of the log\n" + text_of(error, KeyError("an earlier one"))) == wanted


@given(st.text())
def test_any_message_gives_one_short_line(message):
    line = exception_in(text_of(ValueError(message)))
    assert line.startswith("ValueError") and len(line) <= 300 and len(line.splitlines()) == 1


def test_fatal_errors_in_both_formats():
    assert fatal_error_in("F0000 00:00:17.1 12 a.cc:3] Check failed: x\nstack") == "Check failed: x"
    assert fatal_error_in("2027-01-02 10:00:00.1: F a.cc:3] Check failed: y") == "Check failed: y"
    assert fatal_error_in("E0000 00:00:17.1 12 a.cc:3] only an error") is None
