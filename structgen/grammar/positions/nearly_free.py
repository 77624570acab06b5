"""A quick scan for a lexeme that takes any text but a few, such as the text between tool calls.

Nearly every token behaves as it does in free text, so only the others are stepped.
"""

from collections.abc import Callable, Iterable

import numpy as np

from structgen.grammar.positions.scan import TokenScan
from structgen.grammar.positions.store import MaskStore
from structgen.limits import tick
from structgen.regex import states
from structgen.regex.lexeme import Lex
from structgen.regex.spellings import Spelling
from structgen.regex.states import Footing
from structgen.regex.strings import TextLanguage, text_of
from structgen.regex.terms import ANYTHING, NOTHING
from structgen.vocabulary.trie import Trie

_MAX_NODES = 20_000  # past these, a scan by classes is quicker

Group = tuple[Lex, int]
Changes = dict[Group | None, list[int]]  # tokens by where they lead; None if they leave


def nearly_free_scan(
    store: MaskStore, lex: Lex, scan: Callable[[Lex], TokenScan]
) -> TokenScan | None:
    """The scan from `lex`; None if the lexeme is of another kind, or too many tokens differ."""
    language = lex.language
    assert isinstance(language, TextLanguage)
    text, footing = language.text, states.footing(lex)
    if text.term is not ANYTHING or text.avoided is NOTHING:
        return None
    if footing is Footing.IN_CHARACTER:  # few tokens can go on at all
        changes = _changes(store.index.trie, lex, None)
        nothing = np.zeros(store.index.width, dtype=np.uint8)
        return None if changes is None else _changed([], nothing, changes)
    if (found := states.settled(language)) is None:
        return None
    settled, stirring = found
    if footing is Footing.BETWEEN and lex is not settled:
        base, changes = scan(settled), _changes(store.index.trie, lex, settled)
        return None if changes is None else _changed(base.groups, base.numbers, changes)
    if lex is not settled and (text.spelling, settled) != (Spelling.ANY_ESCAPE, language.start):
        return None  # the escape may not lead to the settled state
    free = states.alongside(lex, text_of(ANYTHING, text.spelling).start)
    stirred = store.holding(stirring)
    if free is None or stirred is None or (changes := _changes(stirred, lex, None)) is None:
        return None
    base = scan(free)
    numbers = base.numbers.copy()
    numbers[list(stirred.token_ids())] = 0
    # The other tokens keep their groups, and any one of them shows where its group leads here.
    samples = np.zeros(len(base.groups) + 1, dtype=np.intp)
    samples[numbers] = np.arange(len(numbers))
    texts = (store.index.texts[token_id] or b"" for token_id in samples[1:].tolist())
    ends = zip((states.after(lex, text) for text in texts), base.groups, strict=True)
    return _changed([(end, chars) if end else None for end, (_, chars) in ends], numbers, changes)


def _changes(trie: Trie, start: Lex, known: Lex | None) -> Changes | None:
    """The tokens that lead to another state from `start` than they do from `known`."""
    changes: Changes = {}
    pending: list[tuple[Trie, Lex, Lex | None, int]] = [(trie, start, known, 0)]
    for node, lex, other, chars in pending:
        tick()
        if len(pending) > _MAX_NODES:
            return None
        chars += lex.counts
        for byte, child in node.children.items():
            after, other_after = lex.step(byte), other and other.step(byte)
            if after is other_after:
                continue
            if after is None:
                changes.setdefault(None, []).extend(child.token_ids())
                continue
            if child.values:
                changes.setdefault((after, chars), []).extend(child.values)
            if child.children:
                pending.append((child, after, other_after, chars))
    return changes


def _changed(groups: Iterable[Group | None], numbers: np.ndarray, changes: Changes) -> TokenScan:
    every = [None, *groups, *changes]
    numbers = numbers.astype(np.min_scalar_type(len(every)))
    for number, token_ids in enumerate(changes.values(), len(every) - len(changes)):
        numbers[token_ids] = number
    # A group must be there once, and have a token.
    kept: dict[Group | None, int] = {None: 0}
    counts = np.bincount(numbers, minlength=len(every)).tolist()
    pairs = zip(every, counts, strict=True)
    renumbered = [kept.setdefault(group, len(kept)) if count else 0 for group, count in pairs]
    numbers = np.array(renumbered, dtype=np.min_scalar_type(len(kept))).take(numbers)
    return TokenScan([group for group in kept if group], numbers)
