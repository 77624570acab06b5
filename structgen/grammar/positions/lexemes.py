"""The backend's part: which of the whole vocabulary's tokens can go on inside a text lexeme."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from weakref import WeakValueDictionary

from structgen.backend import registry
from structgen.backend.protocol import BackendGrammar
from structgen.grammar.positions.scan import TokenScan
from structgen.grammar.positions.splits import fits
from structgen.grammar.positions.store import MaskStore
from structgen.limits import Deadline
from structgen.regex.lexeme import Lex
from structgen.regex.render import backend_regex, relaxed
from structgen.regex.strings import Text, TextLanguage, go_on_alike
from structgen.vocabulary.mask import Mask


@dataclass
class _Regex:
    text: Text  # where it is wider than the lexeme, the guard narrows its masks
    grammar: BackendGrammar


_compiled: WeakValueDictionary[tuple[MaskStore, str, Text], _Regex] = WeakValueDictionary()


def relaxed_for(backend: str, text: Text) -> Text:
    # A backend that builds its whole automaton up front pays for each state with each token.
    return relaxed(text, 200_000 if registry.load(backend).self_limiting else 400)


class LexemeMasks:
    """All of a grammar's regexes are compiled here, so that none compiles in the step loop."""

    def __init__(
        self, store: MaskStore, backend: str, texts: Iterable[Text], deadline: Deadline
    ) -> None:
        self._store = store
        self._backend = backend
        self._regexes: dict[Text, _Regex] = {}
        self.size_bytes = 0
        for text in texts:
            regex = _compiled.get((store, backend, text))
            if regex is None:
                looser = relaxed_for(backend, text)
                regex = _compiled.get((store, backend, looser)) or _Regex(
                    looser, store.pool.compile(backend, "regex", backend_regex(looser), deadline)
                )
                _compiled[store, backend, looser] = regex
            self._regexes[text] = regex
            self.size_bytes += 0 if regex.text.free else regex.grammar.size_bytes

    def is_known(self, lex: Lex) -> bool:
        return (self._backend, self._twin(lex)) in self._store.masks

    def inside(self, lex: Lex, low: int, high: float) -> Mask:
        """The tokens that stay inside, and leave room to end after `low` to `high` characters."""
        store = self._store
        low = 0 if _text(lex).free or low <= lex.counts else low
        key = (self._backend, lex, low, high)
        mask = store.masks.get(key)
        if mask is None:
            if (low, high) == (0, inf) and go_on_alike(lex, self._twin(lex)):
                return store.keep(key, self._from_backend(lex))
            scan = self.scan(lex)
            wanted = [fits(after, chars, low, high) for after, chars in scan.groups]
            mask = store.keep(key, store.mask_of(scan.words(wanted)))
        return mask

    def scan(self, lex: Lex) -> TokenScan:
        store = self._store
        scan: TokenScan | None = store.others.get((self._backend, lex))
        if scan is None:
            scan = TokenScan(store.index, lex, self._from_backend(lex).words)
            store.others[self._backend, lex] = scan
            store.charge(scan.size_bytes)
        return scan

    def _twin(self, lex: Lex) -> Lex:
        """The state of the backend's regex after some bytes that lead to this one."""
        looser = self._regexes[_text(lex)].text
        if looser is _text(lex):
            return lex
        twin = looser.start
        for byte in lex.path():
            following = twin.step(byte)
            assert following
            twin = following
        return twin

    def _from_backend(self, lex: Lex) -> Mask:
        store, twin = self._store, self._twin(lex)
        mask = store.masks.get((self._backend, twin))
        if mask is None:
            # Only now does a backend's matcher catch up, by any bytes that lead to this state.
            matcher = self._regexes[_text(lex)].grammar.matcher()
            for byte in twin.path():
                if not matcher.accept_token(store.pool.byte_tokens[byte]):
                    raise RuntimeError(f"backend {self._backend!r} rejected {twin.path()!r}")
            mask = store.keep((self._backend, twin), store.mask_of(store.pool.words(matcher)))
        return mask


def _text(lex: Lex) -> Text:
    assert isinstance(lex.language, TextLanguage)
    return lex.language.text
