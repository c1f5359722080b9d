import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.pack.helpers import check, index, manifest


@pytest.fixture
def copy(packed, tmp_path):
    return shutil.copytree(packed, tmp_path / "copy")


def test_an_intact_dataset_passes(packed):
    assert "Intact: 24 samples" in check(packed).output
    result = check(packed, "--json")
    assert result.exit_code == 0
    assert json.loads(result.stdout)["ok"] is True


@pytest.mark.parametrize("shift, cause", [(3, "checksum"), (-510, "tar header")])
def test_one_flipped_bit_is_named(copy, shift, cause):
    row = index(copy)[10]
    shard = copy / manifest(copy)["shards"][row["shard"]]["path"]
    data = bytearray(shard.read_bytes())
    data[row["members"][1]["offset"] + shift] ^= 1
    shard.write_bytes(data)
    result = check(copy)
    assert result.exit_code == 1
    assert f"{shard.name}, key {row['key']}, member txt" in result.output
    (problem,) = json.loads(check(copy, "--json").stdout)["problems"]
    assert cause in problem["problem"]


def test_missing_and_short_shards_are_both_reported(copy):
    (copy / "shard-000000.tar").unlink()
    (copy / "shard-000001.tar").write_bytes((copy / "shard-000001.tar").read_bytes()[:5000])
    result = check(copy)
    assert result.exit_code == 1
    assert "shard-000000.tar: cannot be read" in result.output
    assert "has 5,000 bytes" in result.output and "past the end" in result.output


def test_an_edited_index_is_found(copy):
    stamp = pq.read_metadata(copy / "index.parquet").metadata[b"vstream.fingerprint"]
    table = pq.read_table(copy / "index.parquet")
    table = table.set_column(6, "width", pa.array([7] * 24, pa.int32()))
    pq.write_table(
        table.replace_schema_metadata({"vstream.fingerprint": stamp}), copy / "index.parquet"
    )
    result = check(copy)
    assert result.exit_code == 1 and "was changed after packing" in result.output


def test_a_folder_with_no_dataset_gets_a_message(tmp_path):
    result = check(tmp_path)
    assert result.exit_code == 1 and result.output.startswith("Error: ")
