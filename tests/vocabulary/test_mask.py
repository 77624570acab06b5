import random

import numpy as np
import pytest

from structgen.vocabulary.mask import Mask, Patched, token_ids_of, words_of

WIDTH = 200


def patched(base_ids, token_ids):
    return Patched(Mask(words_of(base_ids, WIDTH), shared=True), tuple(token_ids))


@pytest.mark.parametrize("seed", range(20))
def test_a_patched_mask_allows_its_base_and_its_own_tokens(seed):
    rng = random.Random(seed)
    base_ids = rng.sample(range(WIDTH), rng.choice([0, 3, 150]))
    token_ids = rng.sample(range(WIDTH), rng.randint(1, 40))
    mask, expected = patched(base_ids, token_ids), sorted({*base_ids, *token_ids})
    assert token_ids_of(mask.words).tolist() == expected
    assert [token_id for token_id in range(WIDTH) if token_id in mask] == expected
    assert mask.num_words == len(mask.words) == 7
    assert not mask.is_empty()
    assert token_ids_of(mask.base.words).tolist() == sorted(base_ids)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_a_patched_mask_overwrites_its_row_and_no_other_with_the_sign_bit_too(dtype):
    mask = patched([30, 63], [31, 32, 199])
    for _ in range(2):
        bitmask = np.full((3, 7), 5, dtype=dtype)
        mask.fill(bitmask, 1)
        assert token_ids_of(bitmask[1]).tolist() == [30, 31, 32, 63, 199]
        assert (bitmask[[0, 2]] == 5).all()


def test_a_patched_mask_has_its_own_id_and_cannot_be_written_to():
    mask = patched([1], [2])
    assert mask.id != mask.base.id
    with pytest.raises(ValueError, match="read-only"):
        mask.words[0] = 0
