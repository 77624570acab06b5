# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The Triton kernels. `plain.apply_with_torch` defines their answer.

Logits come as integers of their own size, in chunks of 16 bytes. A chunk that is all allowed
is skipped, one that is all banned is stored without being read, and a mixed one is blended.
"""

import triton
import triton.language as tl


@triton.jit
def _mask_block(
    row_ptr,
    words_ptr,
    block,
    width,
    column_stride,
    num_words,
    MINUS_INFINITY: tl.constexpr,
    LANES: tl.constexpr,
    CHUNKS: tl.constexpr,
):
    chunk = block * CHUNKS + tl.arange(0, CHUNKS)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    word = chunk // (32 // LANES)
    bits = tl.load(words_ptr + word, mask=word < num_words, other=0)
    bits = (bits >> (chunk % (32 // LANES) * LANES)) & ((1 << LANES) - 1)

    column = chunk * LANES + lane
    pointers = row_ptr + column.to(tl.int64) * column_stride
    changes = (bits != (1 << LANES) - 1) & (column < width)
    values = tl.load(pointers, mask=changes & (bits != 0))
    banned = tl.full((CHUNKS, LANES), MINUS_INFINITY, values.dtype)
    tl.store(pointers, tl.where((bits >> lane) & 1 != 0, values, banned), mask=changes)


# Only the logits' address, width and strides are specialised on, so a new batch compiles nothing.
@triton.jit(
    do_not_specialize=["num_rows", "bitmask_stride", "num_words"],
    do_not_specialize_on_alignment=["rows_ptr", "bitmask_ptr"],
)
def mask_from_bitmask(
    logits_ptr,
    num_rows,
    width,
    row_stride,
    column_stride,
    rows_ptr,
    bitmask_ptr,
    bitmask_stride,
    num_words,
    MINUS_INFINITY: tl.constexpr,
    LANES: tl.constexpr,
    CHUNKS: tl.constexpr,
):
    """Program (i, block) masks one block of logits[rows[i]] by bitmask[i]."""
    num_blocks = tl.cdiv(width, LANES * CHUNKS)
    index = (tl.program_id(0) // num_blocks).to(tl.int64)
    block = tl.program_id(0) % num_blocks
    row = index if rows_ptr is None else tl.load(rows_ptr + index).to(tl.int64)
    # A skipped row has no width, so that the mask's load need not wait for the row's.
    limit = tl.where((row >= 0) & (row < num_rows), width, 0)
    _mask_block(
        logits_ptr + row * row_stride,
        bitmask_ptr + index * bitmask_stride,
        block,
        limit,
        column_stride,
        num_words,
        MINUS_INFINITY,
        LANES,
        CHUNKS,
    )


@triton.jit(
    do_not_specialize=["num_rows", "offset", "num_slots", "num_fresh", "num_words"],
    do_not_specialize_on_alignment=["rows_ptr", "table_ptr", "staged_ptr"],
)
def mask_from_table(
    logits_ptr,
    num_rows,
    width,
    row_stride,
    column_stride,
    rows_ptr,
    table_ptr,
    staged_ptr,
    offset,
    num_slots,
    num_fresh,
    num_words,
    MINUS_INFINITY: tl.constexpr,
    LANES: tl.constexpr,
    CHUNKS: tl.constexpr,
):
    """Mask `num_slots` rows, and copy the fresh masks that are to be kept into the table.

    From `offset` on, `staged` holds the fresh masks' words, then the rows (read unless
    `rows_ptr` is given), the slots, and the table row of each fresh mask.
    """
    staged_ptr += offset
    num_blocks = tl.cdiv(width, LANES * CHUNKS)
    index = tl.program_id(0) // num_blocks
    block = tl.program_id(0) % num_blocks
    indices_ptr = staged_ptr + num_fresh.to(tl.int64) * num_words
    slot = tl.load(indices_ptr + num_slots + index).to(tl.int64)
    if index < num_slots:
        row = tl.load((indices_ptr if rows_ptr is None else rows_ptr) + index).to(tl.int64)
        if (slot != -1) & (row >= 0) & (row < num_rows):
            if slot >= 0:
                words_ptr = table_ptr + slot * num_words
            else:
                words_ptr = staged_ptr + (-2 - slot) * num_words
            _mask_block(
                logits_ptr + row * row_stride,
                words_ptr,
                block,
                width,
                column_stride,
                num_words,
                MINUS_INFINITY,
                LANES,
                CHUNKS,
            )
    elif slot >= 0:
        WORDS: tl.constexpr = LANES * CHUNKS // 32
        source_ptr = staged_ptr + (index - num_slots).to(tl.int64) * num_words
        # A loop, since the mask may be wider than these logits.
        for start in range(block * WORDS, num_words, num_blocks * WORDS):
            word = start + tl.arange(0, WORDS)
            words = tl.load(source_ptr + word, mask=word < num_words)
            tl.store(table_ptr + slot * num_words + word, words, mask=word < num_words)
