"""An upper bound on how much longer the completion can get, read from the constraint's tree.

While the budget covers the current completion and this bound, no token can be banned, so closing
has nothing to compute. The bound is the longest path in the graph of nodes and formats, where an
edge weighs the most tokens that taking it adds to the completion. A byte counts as a token.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from math import inf, prod
from typing import NamedTuple
from weakref import WeakKeyDictionary

from structgen.cursor.containers import FreeKey, Items, Members, Value
from structgen.cursor.guard import Guarded
from structgen.cursor.scalars import Scalar
from structgen.cursor.source import ParsedConstraint
from structgen.cursor.spacing import Spaced
from structgen.cursor.state import END, State
from structgen.cursor.tags.formats import EMPTY, Before, Format, InLiteral
from structgen.cursor.tags.schemas import Body
from structgen.cursor.words import Escape
from structgen.grammar.positions.store import MaskStore
from structgen.limits import tick
from structgen.regex import terms
from structgen.regex.automaton import FILLERS
from structgen.regex.charsets import Ranges
from structgen.regex.lexeme import Lex, Lexeme
from structgen.regex.quotes import Quote
from structgen.regex.spellings import spell
from structgen.regex.strings import Text
from structgen.regex.terms import ANYTHING, Op, Term
from structgen.schema.array_form import ArrayForm
from structgen.schema.forms import Form, Node, NumberForm, ScalarForm, WordsForm
from structgen.schema.object_form import ObjectForm, bits_of
from structgen.vocabulary.index import TokenIndex

# A value that the guard judges has no bound. This much is taken to be ample for it.
GUARDED_TOKENS = 320
_SMALL = 128
_SHALLOW = 3
_ESCAPE_BYTES = 6
_DISTINCT_TOKENS = 8  # to make an item differ from the others
_CHANGE_TOKENS = 64  # by which such an item may be longer than the shortest
_NUMBER_BYTES = 8  # a sign, a point, an exponent


class Growth(NamedTuple):
    """After `n` more tokens, the completion takes at most `once + n * per_token` tokens more."""

    once: float
    per_token: float  # zero without recursion
    # What all tokens together add to `once`, up to and including the first that `nests_deeply`.
    shallow: float = inf


class _UnboundedError(Exception):
    """Some part has no known bound, so the whole has none."""


class _Bound(NamedTuple):
    """The longest paths from a vertex. A lap is one that ends in a back edge; -inf if none does."""

    longest: float
    lap: float
    array_lap: float  # a lap that enters no object
    saving: float = 0  # by which the tokens of its shortest text are fewer than its `cost`


class _Facts(NamedTuple):
    """What holds for a whole graph."""

    scale: float = 1  # bytes that a character can take, with whitespace that must come after it
    object_lap: float = 0  # the longest lap of each kind
    array_lap: float = 0
    markup_lap: float = 0
    after_lap: float = 0  # the longest path from where a lap ends


class _Demands(NamedTuple):
    length: float  # characters that a term can still ask for
    period: float  # the step by which its texts' lengths can grow


_Edge = tuple[Hashable | None, float]  # None leads nowhere further
_LEAF = _Bound(0, -inf, -inf)
_BACK_EDGE = _Bound(0, 0, 0)

# Each entry lives only as long as its key, which the grammar cache counts.
_endings: WeakKeyDictionary[Lexeme, tuple[float, int]] = WeakKeyDictionary()


def _known_bodies(store: MaskStore) -> WeakKeyDictionary[Body, tuple[_Bound, _Facts]]:
    return WeakKeyDictionary()


def growth_of(parsed: ParsedConstraint, store: MaskStore) -> Growth:
    # Most keys are so short that counting their tokens would not repay its time.
    growth = _growth(parsed, _Graph(store, len), store.index)
    if growth.once + growth.per_token > _SMALL and not parsed.bodies:
        return _growth(parsed, _Graph(store, store.index.count), store.index)
    return growth


def _growth(parsed: ParsedConstraint, graph: "_Graph", index: TokenIndex) -> Growth:
    try:
        for body in parsed.bodies:
            graph.add_body(body)
        bound = graph.bound(_root_of(start := parsed.start()))
    except (RecursionError, _UnboundedError):
        return Growth(inf, inf)
    if isinstance(start, Value):
        graph.bound(start.gaps.after_separator)  # The other gaps are the same, or empty.
    scale, object_lap, array_lap, markup_lap, after_lap = graph.facts
    # A lap takes the colon after a key, an opening bracket, or in markup at least a byte.
    per_token = object_lap * index.most_members + array_lap * index.most_arrays
    per_token += markup_lap * index.horizon
    shallow = inf if markup_lap else per_token + (_SHALLOW + 1) * max(object_lap, array_lap)
    once = max(bound.longest, bound.lap + after_lap)
    return Growth(scale * once, scale * per_token, scale * shallow)


def nests_deeply(state: State) -> bool:
    """Whether more than a few recursive arrays and objects are open. Each may end in a lap."""
    pending, seen = [(state, 0)], set()
    for state, count in pending:
        while following := getattr(state, "next", None):
            if isinstance(state, Members | Items):
                count += state.form.is_recursive
            if count > _SHALLOW:
                return True
            state = following
        if isinstance(state, Guarded | Escape):  # rare, and so taken to be deep
            return True
        inner = (state.place,) if isinstance(state, Spaced) else getattr(state, "parts", ())
        for each in (state.members,) if isinstance(state, FreeKey) else inner:
            if (each, count) not in seen:
                seen.add((each, count))
                pending.append((each, count))
    return False


def _root_of(start: State) -> Hashable:
    match start:
        case Value():
            return start.node
        case Scalar():
            return start.form
        case Before():
            return start.format
        case InLiteral():
            return start.source
    return EMPTY if start is END else start


class _Graph:
    def __init__(self, store: MaskStore, count: Callable[[bytes], int]) -> None:
        """`count` gives at least the tokens of a text."""
        self._count = count
        self.facts = _Facts()
        self._store = store
        self._sizes: dict[Form, float] = {}
        self._bounds: dict[Hashable, _Bound] = {}
        self._reentered: set[Hashable] = set()

    def add_body(self, body: Body) -> None:
        """A tool's schema is analysed once, for all the tags that have it."""
        bodies = self._store.only(_known_bodies)
        if (known := bodies.get(body)) is None:
            graph = _Graph(self._store, self._store.index.count)
            known = bodies[body] = graph.bound(body.format), graph.facts
        self._bounds[body.format] = known[0]
        self._note(known[1])

    def _note(self, facts: _Facts) -> None:
        self.facts = _Facts(*map(max, self.facts, facts))

    def bound(self, vertex: Hashable) -> _Bound:
        if (known := self._bounds.get(vertex)) is not None:
            if known is _BACK_EDGE:
                self._reentered.add(vertex)
            return known
        tick()
        self._bounds[vertex] = _BACK_EDGE
        longest, lap, array_lap, saving = _LEAF
        # A node with one form needs no vertex for it.
        alone = vertex.forms[0] if isinstance(vertex, Node) and len(vertex.forms) == 1 else vertex
        owed, edges = self._edges(alone)
        costliest = 0.0  # of the members or items that may be owed, each with a small change
        surplus = self._surplus(vertex)
        for target, weight in edges:
            if not weight + surplus < inf:
                raise _UnboundedError
            below = _LEAF if target is None else self.bound(target)
            if below.saving and isinstance(vertex, Format):
                if not weight:
                    saving += below.saving
                elif isinstance(target, Format) and weight >= target.cost:
                    weight -= below.saving
            weight += max(surplus, 0)
            longest = max(longest, weight + below.longest)
            if owed:
                costliest = max(costliest, weight + min(below.longest, _CHANGE_TOKENS))
            if below.lap >= 0:
                lap = max(lap, weight + below.lap)
                array_lap = max(array_lap, weight + below.array_lap)
        array_lap = -inf if isinstance(alone, ObjectForm) else array_lap
        more = owed * costliest
        saving = min(saving + max(-surplus, 0), getattr(vertex, "cost", 0))
        found = self._bounds[vertex] = _Bound(longest + more, lap + more, array_lap + more, saving)
        if vertex in self._reentered and isinstance(vertex, Format):
            self._note(_Facts(markup_lap=found.lap, after_lap=found.longest))
        elif vertex in self._reentered:
            for form in vertex.forms if isinstance(vertex, Node) else (vertex,):
                if isinstance(form, ArrayForm | ObjectForm):
                    form.is_recursive = True
            self._note(_Facts(1, found.lap, found.array_lap, after_lap=found.longest))
        return found

    def _surplus(self, vertex: Hashable) -> float:
        """The tokens of a value's shortest text less its `cost`, which counts JSON's bytes."""
        if isinstance(vertex, Node) and vertex.forms:
            return min(self._size(vertex.forms[0]) - vertex.cost, 0)
        if isinstance(vertex, Format) and vertex.in_markup:
            shortest = vertex.enter(END).completion()
            return self._count(shortest.text()) - vertex.cost if shortest else inf
        return 0

    def _edges(self, vertex: Hashable) -> tuple[float, Iterable[_Edge]]:
        """How many members or items it may owe once its cheapest are used up, and its edges."""
        match vertex:
            case Node():
                return 0, ((form, self._size(form)) for form in vertex.forms)
            case ScalarForm():
                return 0, [(None, self._scalar(vertex))]
            case WordsForm():
                return 0, [(None, max(map(len, vertex.texts)))]
            case ObjectForm():
                missing = max(vertex.low - vertex.required.bit_count(), 0)
                return missing + vertex.all_owed.bit_count(), self._members(vertex)
            case ArrayForm():
                owed = vertex.low + vertex.owing + len(vertex.slots) - 1
                return owed * bool(vertex.unique or vertex.contains), self._items(vertex)
            case Lex():  # the whitespace between JSON's tokens
                text = vertex.language.text  # type: ignore[attr-defined]
                chars = _longest_ending(text)[0] if vertex.first else 0
                self._note(_Facts(scale=1 + (not vertex.accepting) * chars))
                return 0, [(None, chars)]
            case Format() if (parts := vertex.parts()) is not None:
                return 0, parts
        return 0, [(None, inf)]

    def _scalar(self, form: ScalarForm) -> float:
        if isinstance(form, NumberForm):
            shape = form.shape
            edges = (edge for interval in shape.intervals for edge, _ in interval)
            stated = (shape.multiple_of or 0, *shape.not_multiple_of, *edges)
            return _NUMBER_BYTES + max(len(str(number)) for number in stated)
        chars, width = _longest_ending(form.lexeme)
        start = form.lexeme.start if width > 1 else None
        if start and (form.low or len(start.shortest) > start.least(0)):
            self._note(_Facts(scale=width))  # A form's `cost` counts characters.
        return width * min(2 * chars + form.low if form.low else chars, form.high)

    def _members(self, form: ObjectForm) -> Iterator[_Edge]:
        judged = _judged(form)
        for index, options in enumerate(form.members):
            key = judged + self._key(form, index)
            for node, _ in options:
                if node.cost < inf:
                    counted = form.required >> index & 1 and len(options) == 1
                    yield node, key if counted else key + self._size(node.forms[0])
        for extra in form.usable_extras:
            node, key = extra.option.node, 2 + extra.key.measure() + self._scalar(extra.key)
            yield node, judged + key + self._size(node.forms[0])

    def _items(self, form: ArrayForm) -> Iterator[_Edge]:
        extra = 1 + _judged(form) + _DISTINCT_TOKENS * form.unique
        nodes = (node for node in form.children() if node.cost < inf)
        return ((node, extra + self._size(node.forms[0])) for node in nodes)

    def _key(self, form: ObjectForm, index: int) -> float:
        return self._count(b',"%s:' % form.texts[index])

    def _size(self, form: Form) -> float:
        """At least the tokens of its shortest value. But for required keys, each byte counts."""
        if not isinstance(form, ObjectForm):
            return form.cost
        if form not in self._sizes:
            size = form.cost
            for index in bits_of(form.required):
                node = form.members[index][0].node
                size += self._key(form, index) + self._size(node.forms[0])
                size -= len(form.names[index]) + 4 + node.cost
            self._sizes[form] = size
        return self._sizes[form]


def _judged(form: Form) -> int:
    return GUARDED_TOKENS if form.checks else 0


def _longest_ending(lexeme: Lexeme) -> tuple[float, int]:
    """The most characters that any state needs to reach the end, and the most bytes of one."""
    if (found := _endings.get(lexeme)) is None:
        assert isinstance(lexeme, Text)
        if isinstance(lexeme, Quote):
            found = 0 if lexeme.term is ANYTHING else inf, _ESCAPE_BYTES
        else:
            chars = lexeme.span
            if chars == inf:
                whole = terms.both((lexeme.term, terms.negate(lexeme.avoided)))
                length, period = _demands(whole, False, {})
                chars = 2 * length + period
            found = chars, max(map(_width, terms.every_set(lexeme.term)), default=1)
        _endings[lexeme] = found
    return found


def _demands(term: Term, negated: bool, known: dict[tuple[Term, bool], _Demands]) -> _Demands:
    """For an estimate where conditions meet in one text, by look-around, `allOf` or `not`.

    Their lengths add up, and the periods of their loops multiply. An exact bound would take the
    whole product automaton.
    """
    if (term, negated) not in known:
        tick()
        parts = terms.sequence(term) if term.op is Op.CAT else term.parts
        inner = [_demands(part, negated or term.op is Op.NOT, known) for part in parts]
        lengths, periods = [each.length for each in inner], [each.period for each in inner]
        length, period = sum(lengths), max(periods, default=1)
        if term.op is Op.CHARS:
            length = 1
        elif term.op is Op.WORDS:
            length = max(map(len, term.words))
        elif term.op is Op.ALT:
            length = max(lengths, default=0)
        elif term.op is Op.REPEAT:
            # To miss a repeat, a text may have to go past its highest count.
            length *= max(term.high if negated and term.high < inf else term.low, 1)
            period = max(period, parts[0].least) if term.high > term.low + 1 else period
        elif term.op is Op.AND:
            period = prod(periods)
        elif not term.plain:
            looks = [each for each, part in zip(periods, parts, strict=True) if not part.plain]
            period = prod(looks) * max(
                (e for e, p in zip(periods, parts, strict=True) if p.plain), default=1
            )
        known[term, negated] = _Demands(length, period)
    return known[term, negated]


def _width(characters: Ranges) -> int:
    """The bytes of the character that a completion takes from this set."""
    if any(low <= ord(filler) <= high for filler in FILLERS for low, high in characters[:8]):
        return 1
    return max((len(spell(chr(code))) for span in characters for code in span), default=1)
