"""Masks of the tokens that stay inside a text lexeme.

A backend computes them for a plain regex with few states, and a scan for all other lexemes.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from weakref import WeakValueDictionary

from structgen.backend import registry
from structgen.backend.protocol import BackendGrammar
from structgen.cursor.guard import Guarded, core, rewrap
from structgen.cursor.scalars import Scalar
from structgen.cursor.state import State
from structgen.grammar.positions.letters import ClassTrie, Letters
from structgen.grammar.positions.nearly_free import nearly_free_scan
from structgen.grammar.positions.scan import Moves, TokenScan
from structgen.grammar.positions.store import ENTRY_BYTES, MaskStore
from structgen.limits import Deadline
from structgen.regex import states
from structgen.regex.lexeme import Language, Lex
from structgen.regex.render import backend_regex, suits_backend
from structgen.regex.states import Footing
from structgen.regex.strings import Text
from structgen.regex.terms import Op, Term
from structgen.untracked import untrack
from structgen.vocabulary.mask import Mask

_TERM_BYTES, _WORD_BYTES = 400, 80


def is_scanned(backend: str, text: Text) -> bool:
    # A backend that builds its whole automaton up front pays for each state with each token.
    return not suits_backend(text, 20_000 if registry.load(backend).self_limiting else 400)


def _size_of(term: Term) -> int:
    seen, pending = {term}, [term]
    for each in pending:
        pending += (part for part in each.parts if part not in seen)
        seen.update(each.parts)
    words = sum(len(each.words) for each in seen if each.op is Op.WORDS)
    return _TERM_BYTES * len(seen) + _WORD_BYTES * words


@dataclass
class _Source:
    """The backend's grammar for a lexeme, or None if its masks come from a scan."""

    grammar: BackendGrammar | None
    size_bytes: int = 0
    # Whether `parses` splits it. A backend cannot: no text may lead its matcher to one branch.
    by_branches: bool = False


_SCAN = _Source(None)


class _Shared:
    """The caches that all grammars of one store share."""

    def __init__(self, store: MaskStore) -> None:
        self.letters = Letters(store.index.texts, store.index.width)
        self.sources: WeakValueDictionary[tuple[str, Text], _Source] = WeakValueDictionary()
        self.tries: dict[bytes, ClassTrie] = store.table()
        self.moves: dict[tuple[Language, Footing], Moves] = store.table()
        self.scans: dict[Lex, TokenScan] = store.table()
        self.of_groups: dict[tuple[TokenScan, bytes], Mask] = store.table()
        # By the backend, or None for a scan's; then by the state and the room to end.
        self.masks: dict[tuple[str | None, Lex, int, float], Mask] = store.table()


class LexemeMasks:
    """One grammar's lexeme masks. Its regexes are compiled up front, and never during a step."""

    def __init__(
        self, store: MaskStore, backend: str, texts: Iterable[Text], deadline: Deadline
    ) -> None:
        self._store = store
        self._backend = backend
        self._shared = shared = store.only(_Shared)
        self._sources: dict[Text, _Source] = {}
        self.size_bytes = 0
        for text in texts:
            source = shared.sources.get((backend, text))
            if source is None:
                source = shared.sources[backend, text] = self._source(text, deadline)
            self._sources[text] = source
            self.size_bytes += 0 if text.free else source.size_bytes

    def _source(self, text: Text, deadline: Deadline) -> _Source:
        size = _size_of(text.term)
        if is_scanned(self._backend, text):
            return _Source(None, size, text.term.counting and not suits_backend(text, inf))
        grammar = self._store.pool.compile(self._backend, "regex", backend_regex(text), deadline)
        return _Source(grammar, size + grammar.size_bytes)

    def parses(self, parse: State) -> Iterable[State]:
        """Split a parse into branches whose masks are likelier to be cached. Their union is its
        own.
        """
        scalar = core(parse) if type(parse) is Guarded else parse
        if not isinstance(scalar, Scalar) or scalar.lex.is_start():
            return (parse,)
        text = scalar.form.lexeme
        if not isinstance(text, Text) or not self._sources.get(text, _SCAN).by_branches:
            return (parse,)
        store, form, horizon = self._store, scalar.form, self._store.index.horizon
        branches = states.branches(scalar.lex) or [scalar.lex]
        # Beside a branch that takes any text, another counts only where a token can close it.
        roomy = type(scalar) is Scalar and scalar.bounds(horizon)[1] == inf
        if roomy and (widest := next(filter(states.takes_all, branches), None)):
            trie, split = store.index.quote_trie, store.split
            if form.quote == b'"':
                branches = [b for b in branches if b is widest or split(trie, b, b'"').exits]
            elif not form.quoted:
                branches = [widest]
        elif parse is scalar and scalar.text is None and not form.counted and len(branches) < 4:
            branches = [states.within(branch, horizon) for branch in branches]
        found = (scalar.skip(branch, 0, b"") for branch in branches)
        return [rewrap(parse, each) for each in found if each and each.has_ending()]

    def inside(self, lex: Lex, low: int, high: float) -> Mask:
        """The tokens that stay inside, and leave room to end after `low` to `high` characters."""
        store, text = self._store, states.text_at(lex)
        low = 0 if text.free or low <= lex.counts else low
        grammar = self._sources.get(text, _SCAN).grammar if (low, high) == (0, inf) else None
        key = (self._backend if grammar else None, lex, low, high)
        mask = self._shared.masks.get(key)
        if mask is None:
            twin = states.simpler(lex) if high == inf else None
            # A backend's mask costs less than a first scan, and free text has had its scan.
            if twin and (not grammar or states.text_at(twin).free):
                mask = self.inside(twin, 0, inf)
            elif grammar:
                mask = store.mask_of(store.pool.mask_after(grammar, lex.path()))
            elif (needed := self.scan(lex).needed(low, high)) != high:
                mask = self.inside(lex, low, needed)
            else:
                mask = store.mask_of(self.scan(lex).within(low, high))
            self._shared.masks[key] = mask
            untrack(key)
            store.charge(ENTRY_BYTES)
        return mask

    def of_groups(self, scan: TokenScan, wanted: tuple[bool, ...]) -> Mask:
        """The tokens of a scan's wanted groups."""
        if not any(wanted):
            return self._store.empty
        key = scan, bytes(wanted)
        mask = self._shared.of_groups.get(key)
        if mask is None:
            mask = self._shared.of_groups[key] = self._store.mask_of(scan.words(wanted))
            self._store.charge(ENTRY_BYTES + len(wanted))
        return mask

    def scan(self, lex: Lex) -> TokenScan:
        scans = self._shared.scans
        return scans.get(lex) or self._store.once(scans, lex, lambda: self._scan(lex))

    def _scan(self, lex: Lex) -> TokenScan:
        scan = nearly_free_scan(self._store, lex, self.scan) or self._scan_by_classes(lex)
        self._shared.scans[lex] = scan
        self._store.charge(scan.size_bytes)
        return scan

    def _scan_by_classes(self, lex: Lex) -> TokenScan:
        table, footing = self._shared.moves, states.footing(lex)
        # Out of the table while it is in use, so that no other thread has to wait for it.
        moves = table.pop((lex.language, footing), None)
        size = moves.size_bytes if moves else 0
        moves = moves or Moves(self._trie(states.text_at(lex), footing))
        try:
            return moves.scan(lex)
        finally:
            table[lex.language, footing] = moves
            self._store.charge(moves.size_bytes - size)

    def _trie(self, text: Text, footing: Footing) -> ClassTrie:
        shared = self._shared
        alike = shared.letters.alike(states.classes(text, footing))
        key = alike.tobytes()

        def build() -> ClassTrie:
            trie = shared.tries[key] = ClassTrie(shared.letters, alike)
            self._store.charge(trie.size_bytes + alike.nbytes)
            return trie

        return self._store.once(shared.tries, key, build)
