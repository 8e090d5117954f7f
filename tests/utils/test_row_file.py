"""The checksummed store under every cache."""

import numpy as np
import pytest

from domainbed_ext.errors import Damaged
from domainbed_ext.utils.row_file import MISSING, RowFile, load_value, store_value

KEYS = np.array([7, 0, 2**64 - 1], np.uint64)
ROWS = np.arange(12, dtype=np.uint8).reshape(3, 4)


def flip_byte(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def test_another_reader_finds_rows_by_key_and_the_later_of_two_counts(tmp_path):
    writer, reader = RowFile(tmp_path, 4), RowFile(tmp_path, 4)
    assert reader.find(KEYS).tolist() == [MISSING] * 3
    writer.add(KEYS, ROWS)
    writer.add(KEYS[:1], ROWS[2:])
    assert np.array_equal(reader.read(reader.find(KEYS)), ROWS[[2, 1, 2]])
    assert reader.find(np.array([1, 8], np.uint64)).tolist() == [MISSING] * 2


@pytest.mark.parametrize(("name", "position"), [("rows", 5), ("keys", 24)])
def test_a_damaged_row_is_never_returned_and_can_be_added_again(name, position, tmp_path):
    file = RowFile(tmp_path, 4)
    file.add(KEYS, ROWS)
    flip_byte(tmp_path / name, position)
    with pytest.raises(Damaged, match=tmp_path.name):
        file.read(file.find(KEYS))
    assert file.drop_damaged(KEYS) == 1 and file.find(KEYS).tolist() == [0, MISSING, 2]
    file.add(KEYS[1:2], ROWS[1:2])
    assert np.array_equal(file.read(file.find(KEYS)), ROWS)


def test_a_value_is_loaded_only_whole_and_under_its_stamp(tmp_path):
    folder = tmp_path / "value"
    assert load_value(folder, "first") is None
    store_value(folder, "first", b"a long value")
    store_value(folder, "second", b"short")
    assert (load_value(folder, "first"), load_value(folder, "second")) == (None, b"short")
    flip_byte(folder / "rows", 0)
    assert load_value(folder, "second") is None
