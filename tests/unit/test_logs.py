import tempfile

from hypothesis import given
from hypothesis import strategies as st

from cluster.control import logs


def read(reader, *paths, complete=False):
    return [line for _, line in reader.new_lines([str(path) for path in paths], complete=complete)]


@given(st.lists(st.text("aé€ ", max_size=5), max_size=8), st.integers(1, 7))
def test_lines_come_whole_and_once_however_they_are_written(lines, step):
    content, reader, seen = "".join(f"{line}\n" for line in lines).encode(), logs.LogReader(), []
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        for start in range(0, len(content), step):
            file.write(content[start : start + step])
            seen += read(reader, file.name)
    assert seen == lines


def test_a_last_line_without_a_newline_comes_when_the_log_is_complete(tmp_path):
    (path := tmp_path / "a.log").write_bytes(b"one\r\nbad \xff")
    reader = logs.LogReader()
    assert read(reader, path) == ["one"]
    assert read(reader, path, complete=True) == ["bad \ufffd"]


def test_a_log_that_is_removed_can_be_read_on_and_one_never_opened_is_missing(tmp_path):
    reader = logs.LogReader()
    with open(path := tmp_path / "a.log", "wb", buffering=0) as file:
        assert read(reader, path) == []
        path.unlink()
        file.write(b"late\n")
    assert read(reader, path, tmp_path / "b.log") == ["late"]
    assert reader.missing == {str(tmp_path / "b.log")}


def test_an_endless_line_comes_in_bounded_parts_and_a_tail_is_the_end(tmp_path):
    (path := tmp_path / "a.log").write_text("x" * (2**21 + 5) + "\nlast\n")
    assert [len(line) for line in read(logs.LogReader(), path)] == [2**20, 2**20, 5, 4]
    assert logs.tail([str(path), str(tmp_path / "gone")], 1) == "last"
