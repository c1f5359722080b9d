import numpy as np
import pyarrow as pa
import pytest

from vstream.base.hashing import hash_each, hash_ints, hash_strings, permute


def test_the_hash_is_splitmix64():
    # The first outputs of the reference generator for the seeds 0 and 1234567.
    assert hash_ints(0) == 0xE220A8397B1DCDAF
    assert hash_ints(1234567) == 6457827717110365317


def test_array_and_scalar_forms_agree():
    assert hash_each(hash_ints(1, 2), np.arange(3)).tolist() == [
        hash_ints(1, 2, n) for n in range(3)
    ]


def test_a_string_hashes_the_same_wherever_it_stands():
    texts = ["ab", "", "ba", "ab", "語"]
    whole = hash_strings(7, pa.chunked_array([texts])).tolist()
    assert whole == [hash_strings(7, pa.chunked_array([[text]]))[0] for text in texts]
    assert whole[2:] == hash_strings(7, pa.chunked_array([texts]).slice(2)).tolist()
    assert len(set(whole)) == 4


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_permute_is_a_bijection(size):
    moved = permute(np.full(size, 5, np.uint64), np.arange(size), np.full(size, size))
    assert sorted(moved) == list(range(size))


@pytest.mark.parametrize("size", [2, 5, 40])
def test_permute_sends_a_position_everywhere_alike(size):
    keys = hash_each(1, np.arange(2000 * size))
    counts = np.bincount(permute(keys, np.zeros(len(keys), int), np.full(len(keys), size)))
    assert np.abs(counts - 2000).max() < 200
