import random
import tempfile
import tracemalloc
from pathlib import Path

import pytest

from ackwire.broker import Backlog


def open_files():
    return len(list(Path("/proc/self/fd").iterdir()))


@pytest.mark.parametrize("seed", range(3))
def test_order_holds_between_memory_and_files_and_no_file_stays_open(seed):
    chance, backlog, expected = random.Random(seed), Backlog(2**19), []
    open_before = open_files()
    for number in range(600):
        if expected and chance.random() < 0.4:
            taken = backlog.take(chance.randint(1, 4))
            assert taken == [expected.pop(0) for _ in taken]
        else:
            items = [(number, bytes(chance.randrange(100_000))) for _ in range(3)]
            expected += items
            backlog.put(items, sum(len(body) for _, body in items))
        assert backlog.count == len(expected)
    rest = []
    while backlog:
        rest += backlog.take()
    assert rest == expected
    assert (backlog.size, backlog.count) == (0, 0)
    assert open_files() <= open_before


def test_memory_stays_flat():
    backlog = Backlog(2**20)
    tracemalloc.start()
    try:
        for number in range(400):
            backlog.put([(number, bytes(100_000))], 100_000)
        assert [backlog.take()[0][0] for _ in range(400)] == list(range(400))
        assert tracemalloc.get_traced_memory()[1] < 2 * 2**20
    finally:
        tracemalloc.stop()


def test_without_a_disk_one_large_chunk_fits_and_the_next_raises_but_is_kept(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    backlog = Backlog(10)
    backlog.put([bytes(100)], 100)
    with pytest.raises(FileNotFoundError):
        backlog.put([b"a"], 1)
    assert [backlog.take(), backlog.take()] == [[bytes(100)], [b"a"]]
