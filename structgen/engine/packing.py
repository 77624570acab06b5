"""A step's rows as the index tensors that the model and its attention read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from structgen.engine.attention import Group, Layout
from structgen.engine.config import BLOCK_SIZE, num_blocks
from structgen.engine.kv_cache import KVCache
from structgen.engine.messages import Row

Indices = NDArray[np.int64]


class Batch(NamedTuple):
    """`keep` lists the tokens whose logits are wanted."""

    token_ids: torch.Tensor
    position_ids: torch.Tensor
    keep: torch.Tensor
    layout: Layout


@dataclass
class Packed:
    """The rows end to end, on the host. `owners` gives each token's row."""

    rows: Sequence[Row]
    token_ids: Indices
    positions: Indices
    position_ids: Indices
    owners: Indices
    starts: Indices
    tables: Indices
    slots: Indices
    keep: Indices


def pack(rows: Sequence[Row], shifts: Sequence[int]) -> Packed:
    """`shifts` says for each row how far the model's position ids are from the token count."""
    lengths = np.array([len(row.token_ids) for row in rows])
    ends = lengths.cumsum()
    starts = ends - lengths
    owners = np.repeat(np.arange(len(rows)), lengths)
    positions = np.arange(ends[-1]) + (np.array([row.start for row in rows]) - starts)[owners]
    tables = np.zeros((len(rows), num_blocks(max(row.end for row in rows))), dtype=np.int64)
    for index, row in enumerate(rows):
        table = row.blocks[: num_blocks(row.end)]
        tables[index, : len(table)] = table
    return Packed(
        rows=rows,
        token_ids=np.array([token_id for row in rows for token_id in row.token_ids]),
        positions=positions,
        position_ids=positions + np.array(shifts)[owners],
        owners=owners,
        starts=starts,
        tables=tables,
        slots=tables[owners, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
        keep=(ends - 1)[[row.sample for row in rows]],
    )


def grouped(packed: Packed, cache: KVCache, device: torch.device) -> Batch:
    """The step with its rows sorted into groups that need little padding."""
    parts = [packed.token_ids, packed.position_ids, packed.keep, packed.slots]
    order = np.empty_like(packed.token_ids)
    offset = 0
    for members in _groups(packed.rows, device):
        lengths = np.array([len(packed.rows[index].token_ids) for index in members])[:, None]
        steps = np.arange(lengths.max())
        tokens = packed.starts[members][:, None] + np.minimum(steps, lengths - 1)
        real = steps < lengths
        order[tokens[real]] = offset + np.flatnonzero(real)
        offset += tokens.size
        width = num_blocks(max(packed.rows[index].end for index in members))
        parts += [tokens, packed.positions[tokens], packed.tables[members, :width]]

    token_ids, position_ids, keep, slots, *rest, picks = _upload([*parts, order], device)
    groups = [Group(rest[i], rest[i + 1], rest[i + 2]) for i in range(0, len(rest), 3)]
    return Batch(token_ids, position_ids, keep, Layout(cache, slots, groups, picks))


def _groups(rows: Sequence[Row], device: torch.device) -> Iterator[list[int]]:
    # A CPU wants a group's keys to stay in its cache. A GPU wants few launches.
    max_keys, ratio = (2048, 2) if device.type == "cpu" else (1 << 17, 16)
    classes: dict[int, list[int]] = {}
    for index in sorted(range(len(rows)), key=lambda index: -rows[index].end):
        bound = 1
        while bound < len(rows[index].token_ids):
            bound *= ratio
        classes.setdefault(bound, []).append(index)
    for bound, members in classes.items():
        while members:
            longest = rows[members[0]].end
            size = max(1, min(max_keys, (max_keys << 7) // bound) // longest)
            yield members[:size]
            members = members[size:]


def _upload(parts: Sequence[Indices], device: torch.device) -> list[torch.Tensor]:
    flat = torch.from_numpy(np.concatenate(parts, axis=None, dtype=np.int64)).to(device)
    pieces = flat.split([part.size for part in parts])  # type: ignore[no-untyped-call]
    return [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]
