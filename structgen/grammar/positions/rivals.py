"""The tokens that lead a value towards one that is taken.

What is found below a node of the taken set is kept there, so a step's cost does not grow with it.
"""

from collections.abc import Iterator

from structgen.cursor.scalars import Scalar, can_differ
from structgen.limits import tick
from structgen.regex.lexeme import Lex
from structgen.schema.forms import ScalarForm
from structgen.schema.taken import Taken
from structgen.vocabulary.index import TokenIndex
from structgen.vocabulary.trie import Trie

Ids = tuple[int, ...]


def towards(scalar: Scalar, node: Trie) -> tuple[Ids, Ids]:
    """The tokens after which only rivals are left, and those that finish one and go on."""
    if not scalar.rivals.size:
        return (), ()
    return _towards(scalar.form, scalar.lex, scalar.count, scalar.rivals, node)


def _towards(form: ScalarForm, lex: Lex, count: int, rivals: Taken, node: Trie) -> tuple[Ids, Ids]:
    if rivals.memo is None:
        rivals.memo = {}
    found: tuple[Ids, Ids] | None = rivals.memo.get((form, lex, count, node))
    if found is None:
        tick()
        trapped: list[int] = []
        leaving: list[int] = []
        for byte, rest in rivals.children.items():
            child, after = node.children.get(byte), lex.step(byte)
            longer = form.count_after(count, after, lex.counts) if after and form.counted else 0
            if child and after and longer is not None:
                if child.values and not can_differ(form, after, longer, rest):
                    trapped += child.values
                if child.children:
                    if b'"' in rest:
                        leaving += _leaving(child, form.quote)
                    below = _towards(form, after, longer, rest, child)
                    trapped += below[0]
                    leaving += below[1]
        found = rivals.memo[form, lex, count, node] = tuple(trapped), tuple(leaving)
    return found


def finishing(rivals: Taken, node: Trie, index: TokenIndex) -> Iterator[int]:
    """The tokens below the node that spell the rest of a rival string, its quote included."""
    for rival in rivals.within(index.closed, index.closed_trie):
        if len(rival) > 1 and len(nodes := node.along(rival)) == len(rival):
            yield from nodes[-1].token_ids()


def along(rivals: Taken, node: Trie) -> Iterator[int]:
    """The tokens below the node that some rival starts with."""
    pending = [(rivals, node)] if rivals.size else []
    for rivals, node in pending:
        for byte in rivals.children.keys() & node.children.keys():
            yield from node.children[byte].values
            pending.append((rivals.children[byte], node.children[byte]))


def _leaving(node: Trie, quote: bytes) -> Iterator[int]:
    for byte, child in node.children.items():
        if byte in quote if quote else byte not in b"0123456789.":
            yield from child.token_ids()
