"""The tokens that lead a value towards one that is taken.

Results are cached in the nodes of the taken set, so a step's cost does not grow with the set.
"""

from collections.abc import Iterable, Iterator

from structgen.cursor.guard import Guarded, core, owed_blanks
from structgen.cursor.scalars import Scalar, can_differ
from structgen.cursor.spacing import BLANKS, Spaced
from structgen.cursor.state import State
from structgen.grammar.positions.store import MaskStore
from structgen.limits import tick
from structgen.regex.lexeme import Lex
from structgen.regex.spellings import BACKSLASH
from structgen.schema.escapes import split_unfinished
from structgen.schema.forms import ScalarForm
from structgen.schema.taken import Rivals
from structgen.vocabulary.index import TokenIndex
from structgen.vocabulary.trie import Trie

Ids = tuple[int, ...]


def towards(scalar: Scalar, node: Trie) -> tuple[Ids, Ids]:
    """The tokens after which only rivals are left, and those that finish one and go on."""
    if not scalar.rivals.size:
        return (), ()
    return _towards(scalar.form, scalar.lex, scalar.count, scalar.rivals, node)


def _towards(form: ScalarForm, lex: Lex, count: int, rivals: Rivals, node: Trie) -> tuple[Ids, Ids]:
    if rivals.memo is None:
        rivals.memo = {}
    found: tuple[Ids, Ids] | None = rivals.memo.get((form, lex, count, node))
    if found is None:
        tick()
        trapped: list[int] = []
        leaving: list[int] = []
        for byte in node.children.keys() & rivals.first:
            if (after := lex.step(byte)) is None or not (rest := rivals.child(byte)).size:
                continue
            longer = form.count_after(count, after, lex.counts) if form.counted else 0
            if longer is None:
                continue
            child = node.children[byte]
            if child.values and not can_differ(form, after, longer, rest):
                trapped += child.values
            if child.children:
                if after.accepting and b'"' in rest:
                    leaving += _leaving(child, form.quote)
                below = _towards(form, after, longer, rest, child)
                trapped += below[0]
                leaving += below[1]
        found = rivals.memo[form, lex, count, node] = tuple(trapped), tuple(leaving)
    return found


def finishing(rivals: Rivals, node: Trie, index: TokenIndex) -> Iterator[int]:
    """The tokens below the node that spell the rest of a rival string, its quote included."""
    for rival in rivals.within_a_token(index):
        if len(rival) > 1 and len(nodes := node.along(rival)) == len(rival):
            yield from nodes[-1].token_ids()


def echoes(text: bytes, mark: bytes, index: TokenIndex) -> Iterable[int]:
    """The tokens that may end a string that starts so, and repeat it as the next item or key."""
    if BACKSLASH not in text:
        return index.echoes.get((text, mark), ())
    if split_unfinished(text)[0] not in index.quoted:
        return ()
    return [i for (_, after), token_ids in index.echoes.items() if after == mark for i in token_ids]


def along(rivals: Rivals, node: Trie) -> Iterator[int]:
    """The tokens below the node that some rival starts with."""
    pending = [(rivals, node)] if rivals.size else []
    for rivals, node in pending:
        for byte in node.children.keys() & rivals.first:
            if (rest := rivals.child(byte)).size:
                yield from node.children[byte].values
                pending.append((rest, node.children[byte]))


def repeating(state: Guarded, node: Trie, store: MaskStore, *, blanks: bool = True) -> Ids:
    """The tokens below the node after which an array or object could only repeat an item.

    Those that close it are left to the mask walk, unless the blind guard has no `closers`.
    """
    memo = state.memo()
    found: Ids | None = memo.get((node, blanks))
    if found is None:
        tick()
        token_ids: list[int] = []
        for byte in node.children.keys() & {*state.rivals.first, *state.guard.span_blanks}:
            after, child = state.step_unchecked(byte), node.children[byte]
            if after is None and not state.guard.blind.closers and state.rivals.child(byte).size:
                token_ids += child.token_ids()
            if not (state.is_inside(after) and after.rivals.size):
                continue
            if not after.if_open():
                token_ids += child.values
            if child.children:
                token_ids += repeating(after, child, store)
        if blanks and not BLANKS.isdisjoint(node.children):
            token_ids += _repeating_after_blanks(state, node, store)
        found = memo[node, blanks] = tuple(token_ids)
    return found


def _repeating_after_blanks(state: Guarded, node: Trie, store: MaskStore) -> Ids:
    here = core(state)
    after: State | None = state
    if type(here) is not Spaced:
        after = next(filter(None, map(state.step_unchecked, BLANKS)), None)
    if not (state.is_inside(after) and type(spaced := core(after)) is Spaced):
        return ()
    split = store.split(node, spaced.lex if spaced is here else spaced.place.space)
    found = () if after.if_open() else split.whole.values  # a blank can end a number
    if split.exits:
        for byte in owed_blanks(spaced):
            after = after.step_unchecked(byte) if state.is_inside(after) else None
        if state.is_inside(after):
            found += repeating(after, split.all_rests, store, blanks=False)
    return found


def _leaving(node: Trie, quote: bytes) -> Iterator[int]:
    for byte, child in node.children.items():
        if byte in quote if quote else byte not in b"0123456789.":
            yield from child.token_ids()
