"""A grammar's terminals as automata over bytes, and which of them may follow which."""

import itertools
from collections.abc import Callable, Sequence
from math import inf

from structgen.cfg import regular
from structgen.cfg.rules import Atom, EndName, Json, Terminal, Tokens
from structgen.lazy import interned, lazy
from structgen.regex import charsets, terms
from structgen.regex.charsets import Ranges
from structgen.regex.lexeme import Language, Lex, Lexeme
from structgen.regex.spellings import BACKSLASH, COMMONLY_ESCAPED, AnySpelling, Spelling
from structgen.regex.strings import text_of
from structgen.regex.terms import ANYTHING, EMPTY, NOTHING, Op, Term

Opaque = Tokens | Json | EndName
"""A leaf that the lexer cannot run. The cursor does."""

_NON_ASCII = (1 << 256) - (1 << 128)
_MAX_CLASS = 16
_MANY_WORDS = 200

# A word, as its bytes or as the bytes that each of its places may hold.
_Word = bytes | tuple[bytes, ...]


class InWords(Lex):
    """A state in a trie of literal words. It costs far less to make than a regex's derivative."""

    __slots__ = ("_depth", "_words")

    def __init__(self, language: Language, words: Sequence[_Word], depth: int) -> None:
        super().__init__(language, depth in map(len, words))
        self._words, self._depth = words, depth
        language.states[self] = self

    @property
    def first(self) -> bytes:
        if self._first is None:
            depth, groups = self._depth, dict[int, list[_Word]]()
            for word in self._words:
                for place in word[depth : depth + 1]:
                    for byte in (place,) if isinstance(place, int) else place:
                        groups.setdefault(byte, []).append(word)
            targets: dict[tuple[_Word, ...], Lex] = {}
            for byte, group in groups.items():
                if (words := tuple(group)) not in targets:
                    ends = max(map(len, words)) == depth + 1
                    targets[words] = ENDED if ends else InWords(self.language, words, depth + 1)
                self.moves[byte] = targets[words]
            self._first = bytes(groups)
        return self._first

    def step(self, byte: int) -> Lex | None:
        return self.moves[byte] if byte in self.first else None

    _move = step

    def many_rests(self) -> list[bytes]:
        """What is left of each word, if they are many and each has one spelling; else nothing."""
        if len(self._words) < _MANY_WORDS:
            return []
        rests = [word[self._depth :] for word in self._words if isinstance(word, bytes)]
        return list(filter(None, rests)) if len(rests) == len(self._words) else []

    def ending(self, at_least: int = 0) -> bytes:
        rests = (word[self._depth :] for word in self._words)
        rest = min((rest for rest in rests if len(rest) >= at_least), key=len)
        return rest if isinstance(rest, bytes) else bytes(place[0] for place in rest)


ENDED = InWords(Language(), [b""], 0)
"""After the last byte of any terminal."""


class _Words(Lexeme):
    def __init__(self, words: tuple[_Word, ...]) -> None:
        super().__init__()
        self.words = words

    def _build(self) -> Language:
        return _WordsLanguage(self)


class _WordsLanguage(Language):
    def __init__(self, lexeme: _Words) -> None:
        super().__init__()
        self._lexeme = lexeme  # Whoever holds a state keeps it interned.
        self.start = InWords(self, lexeme.words, 0)


_words_lexeme = interned(_Words)


def _words_of(term: Term) -> list[_Word]:
    """Empty unless the term is a list of literals, in one case or in any."""
    if term.op is Op.WORDS:
        return [word.encode() for word in term.words]
    if term.op is Op.ALT:
        options = list(map(_words_of, term.parts))
        return [*itertools.chain(*options)] if all(options) else []
    places: list[bytes] = []
    parts = terms.sequence(term)
    for part in parts:
        if part.op is Op.WORDS and len(part.words) == 1:
            places += (bytes((byte,)) for byte in part.words[0].encode())
        elif part.op is Op.CHARS and part.ranges[-1][1] < 0x80:
            places.append(bytes(code for low, high in part.ranges for code in range(low, high + 1)))
            if len(places[-1]) > (2 if parts[1:] else _MAX_CLASS):
                return []
        elif part is not EMPTY:
            return []
    return [tuple(places)]


def _first_bytes(characters: Ranges, escaped: bool) -> int:
    bits = sum([(2 << min(high, 127)) - (1 << low) for low, high in characters[:64] if low < 128])
    bits |= escaped << BACKSLASH
    return bits | _NON_ASCII if characters and characters[-1][1] >= 128 else bits


class Matching:
    """The lexeme that matches a terminal. `first` has a bit for each byte it may start with."""

    def __init__(self, term: Term, first: Ranges, spelling: AnySpelling) -> None:
        self._term = term
        self._spelling = spelling
        self.first = _first_bytes(first, spelling is not Spelling.BARE)

    @lazy
    def lexeme(self) -> Lexeme:
        term, escaped = self._term, self._spelling is not Spelling.BARE
        has_escapes = escaped and charsets.intersection(terms.characters(term), COMMONLY_ESCAPED)
        if not has_escapes and (words := _words_of(term)):
            return _words_lexeme(tuple(words))
        return text_of(term, self._spelling)

    @lazy
    def sample(self) -> bytes:
        """Its shortest text but the empty one."""
        return self.lexeme.start.ending(1)


class Ban:
    """What the last terminal means for the next: the characters that it may not start with.

    `first` has a bit for at least each byte that the next one may start with.
    """

    def __init__(self, lexer: "Lexer", banned: Ranges, after_ignored: bool) -> None:
        self._lexer = lexer
        self.escaped = lexer.escaped
        self.spelling = lexer.spelling
        self._banned = banned
        self._allowed = charsets.complement(banned)
        self._after_ignored = after_ignored
        self.first = _first_bytes(self._allowed, lexer.escaped)
        self._matchings: dict[Symbol, Matching | None] = {}
        self._allowed_ascii = _first_bytes(self._allowed, escaped=False)

    def matching(self, symbol: "Symbol") -> Matching | None:
        """For a symbol with a term. None if all of its texts are banned."""
        if symbol not in self._matchings:
            term, first = symbol.leaf, self._unbanned(symbol)
            assert isinstance(term, Term)
            matching = None
            if first == symbol.first and term.plain:
                matching = symbol.matching if first else None
            elif first and term.plain:
                matching = Matching(regular.starting_with(term, first), first, self.spelling)
            elif first:
                term = terms.both((term, terms.cat(terms.chars(first), ANYTHING)))
                if regular.least_length(term) < inf:
                    matching = Matching(term, first, self.spelling)
            self._matchings[symbol] = matching
        return self._matchings[symbol]

    def _unbanned(self, symbol: "Symbol") -> Ranges:
        """Those of its first characters that may come next."""
        first = symbol.first
        if not (self._banned and first):
            return first
        if first[-1][1] < 128:
            bits = _first_bytes(first, escaped=False)
            if (kept := bits & self._allowed_ascii) in (0, bits):
                return first if kept else ()
        return charsets.intersection(first, self._allowed)

    def allows(self, symbol: "Symbol") -> bool:
        """Whether the symbol may come next, with nothing between."""
        if isinstance(symbol.leaf, Term):
            return self.matching(symbol) is not None
        if isinstance(symbol.leaf, EndName):
            return not self._after_ignored
        return not symbol.first or bool(self._unbanned(symbol))

    @lazy
    def gaps(self) -> list[tuple["Ban", tuple[Matching, ...]]]:
        """Each ban that ignored text can lead to from here, with the fewest terminals that do."""
        found: list[tuple[Ban, tuple[Matching, ...]]] = [(self, ())]
        for ban, path in found:
            for symbol in self._lexer.ignored:
                if all(symbol.ban is not known for known, _ in found):
                    matching = ban.matching(symbol)
                    found += [(symbol.ban, (*path, matching))] if matching else []
        return found

    def reaches(self, symbol: "Symbol") -> bool:
        """Whether the symbol may come next, perhaps after ignored text."""
        return self.allows(symbol) or any(ban.allows(symbol) for ban, _ in self.gaps)

    def spell(self, symbol: "Symbol") -> bytes | None:
        """The symbol's sample, after the ignored text that it needs. None if it cannot come."""
        for ban, path in self.gaps:
            if ban.allows(symbol):
                last = ban.matching(symbol) if isinstance(symbol.leaf, Term) else None
                return b"".join(each.sample for each in (*path, last) if each)
        return None


class Symbol:
    """A terminal as the parser knows it. Its `leaf` is None for the end of the text.

    `length` is that of its shortest text, in characters. The parser takes a symbol only with some
    text, and skips one whose length is 0.
    """

    def __init__(self, leaf: Term | Opaque | None, ban: Ban, length: float) -> None:
        self.leaf = leaf
        self.ban = ban
        self.length = length

    @lazy
    def first(self) -> Ranges:
        return regular.first_of(self.leaf) if isinstance(self.leaf, Term | Json) else ()

    @property
    def is_run(self) -> bool:
        """Whether two of it in a row are one."""
        term = self.leaf
        return isinstance(term, Term) and term.op is Op.REPEAT and term.plain and term.high == inf

    @lazy
    def first_bytes(self) -> int:
        return _first_bytes(self.first, self.ban.escaped)

    @lazy
    def matching(self) -> Matching:
        """Where nothing is banned."""
        assert isinstance(self.leaf, Term)
        return Matching(self.leaf, self.first, self.ban.spelling)


def _as_run(ignored: Terminal) -> Term:
    """`%ignore " "` as `/ +/`, so that a token of many spaces is one terminal."""
    term = ignored.leaf
    assert isinstance(term, Term)
    return terms.repeat(term, 1, inf) if term.op in (Op.CHARS, Op.WORDS) else term


class Lexer:
    """Unless the `spelling` is bare, the text is the inside of a string."""

    def __init__(
        self,
        ignored: Sequence[Terminal],
        spelling: AnySpelling,
        length_of: Callable[[Opaque], float],
    ) -> None:
        self.spelling = spelling
        self.escaped = spelling is not Spelling.BARE
        self._length_of = length_of
        self.no_ban = Ban(self, (), after_ignored=False)
        self.end = Symbol(None, self.no_ban, 0)
        self.bans: dict[Ranges, Ban] = {(): self.no_ban}
        self._symbols: dict[tuple[Term | Opaque, Ban], Symbol] = {}
        self._by_atom: dict[Atom, Symbol] = {}
        self.ignored = [
            Symbol(_as_run(each), Ban(self, each.banned, after_ignored=True), 1)
            for each in ignored
            if each.leaf is not NOTHING
        ]

    def symbol(self, atom: Atom) -> Symbol:
        symbol = self._by_atom.get(atom)
        if symbol is None:
            leaf, banned = (atom.leaf, atom.banned) if isinstance(atom, Terminal) else (atom, ())
            ban = self.bans.get(banned) or self.bans.setdefault(banned, Ban(self, banned, False))
            symbol = self._symbols.get((leaf, ban))
            if symbol is None:
                length = (
                    regular.least_length(leaf) if isinstance(leaf, Term) else self._length_of(leaf)
                )
                symbol = self._symbols[leaf, ban] = Symbol(leaf, ban, length)
            self._by_atom[atom] = symbol
        return symbol

    def symbols(self) -> list[Symbol]:
        return list(self._symbols.values())
