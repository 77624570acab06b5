"""The backend's part: which of the whole vocabulary's tokens can go on inside a text lexeme."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from weakref import WeakValueDictionary

from structgen.grammar import registry
from structgen.grammar.backend import BackendGrammar
from structgen.grammar.mask import Mask
from structgen.grammar.positions.guard import Outcomes
from structgen.grammar.positions.splits import fits
from structgen.grammar.positions.store import MaskStore
from structgen.limits import Deadline
from structgen.schema.lexemes.lexeme import Lex
from structgen.schema.lexemes.render import backend_regex
from structgen.schema.lexemes.strings import Text, TextLanguage


@dataclass
class _Regex:
    grammar: BackendGrammar
    exact: bool  # if not, the guard narrows its masks


_compiled: WeakValueDictionary[tuple[MaskStore, str, Text], _Regex] = WeakValueDictionary()


def regex_for(text: Text, backend: str) -> tuple[str, bool]:
    # A backend that builds its whole automaton up front pays for each state with each token.
    return backend_regex(text, 200_000 if registry.load(backend).self_limiting else 400)


class WideMasks:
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
                source, exact = regex_for(text, backend)
                regex = _Regex(store.pool.compile(backend, "regex", source, deadline), exact)
                _compiled[store, backend, text] = regex
            self._regexes[text] = regex
            self.size_bytes += 0 if text.free else regex.grammar.size_bytes

    def is_known(self, lex: Lex) -> bool:
        return (self._backend, lex) in self._store.masks

    def inside(self, lex: Lex, low: int, high: float) -> Mask:
        """The tokens that stay inside, and leave room to end after `low` to `high` characters."""
        store, text = self._store, _text(lex)
        low = 0 if text.free or low <= lex.counts else low
        if self._regexes[text].exact and (low, high) == (0, inf):
            return self._from_backend(lex)
        key = (self._backend, lex, low, high)
        mask = store.masks.get(key)
        if mask is None:
            outcomes = self.outcomes(lex)
            wanted = [fits(after, chars, low, high) for after, chars in outcomes.groups]
            mask = store.keep(key, store.mask_of(outcomes.words(wanted)))
        return mask

    def outcomes(self, lex: Lex) -> Outcomes:
        store = self._store
        outcomes: Outcomes | None = store.others.get((self._backend, lex))
        if outcomes is None:
            outcomes = Outcomes(store.index, lex, self._from_backend(lex).words)
            store.others[self._backend, lex] = outcomes
            store.charge(outcomes.size_bytes)
        return outcomes

    def _from_backend(self, lex: Lex) -> Mask:
        store = self._store
        mask = store.masks.get((self._backend, lex))
        if mask is None:
            # Only now does a backend's matcher catch up, by any bytes that lead to this state.
            matcher = self._regexes[_text(lex)].grammar.matcher()
            for byte in lex.path():
                if not matcher.accept_token(store.pool.byte_tokens[byte]):
                    raise RuntimeError(f"backend {self._backend!r} rejected {lex.path()!r}")
            mask = store.keep((self._backend, lex), store.mask_of(store.pool.words(matcher)))
        return mask


def _text(lex: Lex) -> Text:
    assert isinstance(lex.language, TextLanguage)
    return lex.language.text
