"""Which members may come next in an object, and the cheapest way to its end.

Sets of named keys are ints, with a bit for each name. `gone` holds those that cannot come any
more: the written ones, and under `key_order="declared"` the skipped ones. `owed` holds the
shape's needs that no member has met yet.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import inf
from typing import NamedTuple

from structgen.constraint import Constraint
from structgen.lazy import lazy
from structgen.limits import tick
from structgen.regex.spellings import spell
from structgen.schema import algebra, escapes
from structgen.schema.bans import NO_BANS, Bans
from structgen.schema.evaluate import satisfies
from structgen.schema.forms import (
    Entries,
    Form,
    Node,
    NodeOf,
    Option,
    ScalarForm,
    subsets,
)
from structgen.schema.key_regions import regions
from structgen.schema.rewrite import MAX_OBLIGATIONS
from structgen.schema.shapes import (
    ALWAYS,
    NEVER,
    Atom,
    Conjunction,
    Need,
    ObjectShape,
    Shape,
    StringShape,
)
from structgen.schema.taken import Taken

FEW_NAMES = 8  # up to so many, the names that may come next are listed for each key
_MAX_NEEDS = 64
_ANY_STRING = Atom.only("", StringShape())


class Extra(NamedTuple):
    """A way to write a member whose key the shape does not name."""

    key: ScalarForm
    option: Option


Choice = tuple[int, Option] | tuple[None, Extra]


def bits_of(mask: int) -> Iterator[int]:
    digits = bin(mask)[:1:-1]
    index = digits.find("1")
    while index >= 0:
        yield index
        index = digits.find("1", index + 1)


class ObjectForm(Form):
    first = b"{"

    def __init__(
        self,
        shape: ObjectShape,
        constraint: Constraint,
        node_of: NodeOf,
        shapes_of: Callable[[Conjunction], Sequence[Shape]],
        bans: Bans,
    ) -> None:
        self._bans = bans
        self.low, self.high = shape.min_properties, shape.max_properties
        self.extras_anywhere = constraint.extra_keys or constraint.key_order == "any"
        self.checks = shape.checks
        self._needs = tuple(self._tracked_needs(shape))
        self.all_owed = (1 << len(self._needs)) - 1
        self.is_counted = bool(self._needs or self.low or self.high < inf)

        def keys(more: Conjunction = ()) -> list[StringShape]:
            conjunction = (_ANY_STRING, *shape.names, *more)
            return [found for found in shapes_of(conjunction) if isinstance(found, StringShape)]

        closed = shape.lists_all() and not shape.names and not constraint.extra_keys
        if closed and (self.low or self._needs):
            closed = _enough_names(shape)
        names = dict.fromkeys(shape.properties)
        if not closed and (shape.names or self._needs):
            for found in keys() + [key for need in self._needs for key in keys((need.key,))]:
                names.update(dict.fromkeys(sorted((found.words or frozenset()) | found.excluded)))
        self._order(list(names), () if constraint.key_order == "any" else shape.listings)
        self._skipped_are_lost = constraint.key_order == "declared"
        self.required = self._bits(shape.required)
        self._blocking = self.required  # no key may come before one of these that is listed ahead
        if shape.conditional and not self._skipped_are_lost:
            self._blocking &= ~self._bits(shape.conditional)
        if shape.names or self._needs or not bans.escapable:
            self.members = [self._options(shape, name, node_of) for name in self.names]
        else:
            self.members = [[Option(node_of(shape.properties[name]))] for name in self.names]
        by_pattern = any(rule.pattern for rule in shape.rules)
        if by_pattern or (not closed and (shape.rules or shape.names or self._needs)):
            self.extras = list(self._extras(shape, keys, node_of, closed))
        else:
            self.extras = [] if closed else [Extra(bans.any_key, Option(node_of(())))]
        self._usable = 0
        self._recent_keys: dict[tuple[int, int, int], tuple[Entries, list[Extra]]] = {}

    def _bits(self, names: frozenset[str]) -> int:
        return sum([1 << i for i, name in enumerate(self.names) if name in names]) if names else 0

    def _tracked_needs(self, shape: ObjectShape) -> list[Need]:
        """The needs that `owed` tracks; the guard checks the rest.

        A need is a member that must exist. One that constrains the value doubles the options.
        """
        if not shape.needs:
            return []
        cheap = [need for need in shape.needs if _is_cheap(need)][:_MAX_NEEDS]
        tracked = cheap + [need for need in shape.needs if not _is_cheap(need)][:MAX_OBLIGATIONS]
        if rest := tuple(need for need in shape.needs if need not in tracked):
            self.checks += (Atom.where("", ObjectShape(needs=rest)),)
        return tracked

    def _order(self, names: list[str], listings: tuple[tuple[str, ...], ...]) -> None:
        """Split the names into ordered chains, one for each `properties`.

        A name that several list goes to the longest. Names of different chains are not ordered.
        """
        if len(listings) == 1 and len(listings[0]) == len(names):
            self.names, self._loose = listings[0], 0
            self._chains: tuple[int, ...] = ((1 << len(names)) - 1,)
            self._chain_starts = (0,) * len(names)
            return
        chain_of = {name: listing for listing in sorted(listings, key=len) for name in listing}
        ordered: list[str] = []
        chains: list[int] = []
        starts: list[int] = []
        for listing in listings:
            chain = [name for name in listing if chain_of[name] is listing]
            start = len(ordered)
            ordered += chain
            starts += [start] * len(chain)
            chains.append((1 << len(ordered)) - (1 << start))
        self._loose = -1 << len(ordered)
        # Tuples of plain values, which the garbage collector stops visiting.
        self.names = (*ordered, *(name for name in names if name not in chain_of))
        self._chains = tuple(chains)
        self._chain_starts = (*starts, *range(len(starts), len(self.names)))

    def _options(self, shape: ObjectShape, name: str, node_of: NodeOf) -> list[Option]:
        value = algebra.value_of(shape, name)
        if (shape.names and not satisfies(shape.names, name)) or self._is_banned(name):
            return []
        if not self._needs:
            return [Option(node_of(value))]
        fitting = [i for i, need in enumerate(self._needs) if satisfies((need.key,), name)]
        free = sum(1 << i for i in fitting if self._needs[i].value.resolved is ALWAYS)
        return [
            Option(
                node_of(value + tuple(self._needs[i].value for i in bits_of(meets))), free | meets
            )
            for meets in subsets(sum(1 << i for i in fitting) & ~free)
        ]

    def _is_banned(self, name: str) -> bool:
        return not self._bans.escapable and self._bans.spell(name) is None

    def _extras(
        self,
        shape: ObjectShape,
        keys: Callable[..., list[StringShape]],
        node_of: NodeOf,
        closed: bool,
    ) -> Iterator[Extra]:
        """If `closed`, only keys that match one of `patternProperties`."""
        free = sum(1 << i for i, need in enumerate(self._needs) if _is_cheap(need))
        for meets in subsets(self.all_owed & ~free):
            needs = [self._needs[i] for i in bits_of(meets)]
            for found in keys(tuple(need.key for need in needs)):
                if found.words is not None:
                    continue
                for region in regions(found._replace(excluded=frozenset()), shape.rules):
                    key = self._bans.form(region.keys).distinct
                    value = (*region.value(shape.rules), *(need.value for need in needs))
                    if (region.matched or not closed) and key.measure() < inf:
                        yield Extra(key, Option(node_of(value), free | meets))

    def children(self) -> Iterable[Node]:
        return self._children

    @lazy
    def _children(self) -> tuple[Node, ...]:
        nodes = [option.node for options in self.members for option in options]
        return tuple(dict.fromkeys([*nodes, *[extra.option.node for extra in self.extras]]))

    def containers(self) -> Iterable[object]:
        lists = (self.members, self.extras, self.usable_extras, *self.members)
        return (
            self,
            self._children,
            *lists,
            *self.extras,
            *itertools.chain.from_iterable(self.members),
        )

    @lazy
    def texts(self) -> tuple[bytes, ...]:
        """Each name as it is written after the opening quote."""
        bans = self._bans
        return tuple([(bans.spell(name) or spell(name)) + b'"' for name in self.names])

    @lazy
    def taken(self) -> Taken:
        """The names, which every other key must differ from."""
        return Taken(tuple(map(escapes.respelled, self.texts)))

    @lazy
    def escapable(self) -> bool:
        """Whether any name can be written with escapes."""
        return bool(escapes.has_escapable(b"".join(self.texts)))

    @lazy
    def entries(self) -> Entries:
        return tuple(sorted(zip(self.texts, itertools.count())))

    @lazy
    def identity(self) -> object:
        """Stands for the form in a cache that must not keep it alive."""
        return object()

    @lazy
    def _ranges(self) -> dict[tuple[int, int], int]:
        return {}

    def bits_between(self, start: int, end: int) -> int:
        """The names in `entries[start:end]`."""
        bits = self._ranges.get((start, end))
        if bits is None:
            bits = sum(1 << index for _, index in self.entries[start:end])
            if end - start > FEW_NAMES:
                self._ranges[start, end] = bits
        return bits

    @lazy
    def keeps_skipped(self) -> bool:
        """Whether it has optional names that may come in any order, whichever were written."""
        optional = self._usable & ~self.required
        return optional.bit_count() > 2 and not (self._skipped_are_lost or self._needs)

    @lazy
    def takes_any_key(self) -> bool:
        """Whether all other keys are alike and unlimited, and each name has one spelling."""
        keys = [extra.key for extra in self.usable_extras]
        return keys == [NO_BANS.any_key] and not self.escapable

    @lazy
    def initials(self) -> bytes:
        return bytes({text[0] for text in self.texts})

    def entries_of(self, names: int) -> Entries:
        texts = self.texts
        if not names & names - 1:
            return [(texts[names.bit_length() - 1], names.bit_length() - 1)] if names else []
        return sorted([(texts[index], index) for index in bits_of(names)])

    def cost_of_name(self, index: int) -> float:
        """What the member adds to the shortest document. A required one adds nothing."""
        if self.required >> index & 1:
            return 0
        return len(self.texts[index]) + self.members[index][0].node.cost

    @lazy
    def _names_by_cost(self) -> list[int]:
        """Sets of names of equal cost, the cheapest first."""
        found: dict[float, int] = {}
        for index in bits_of(self._usable):
            cost = self.cost_of_name(index)
            found[cost] = found.get(cost, 0) | 1 << index
        return [found[cost] for cost in sorted(found)]

    def cheapest_name(self, names: int) -> int:
        if names & names - 1:
            names &= next(each for each in self._names_by_cost if each & names)
        return (names & -names).bit_length() - 1

    def next_keys(self, gone: int, count: int, owed: int) -> tuple[Entries, list[Extra]]:
        """The names that may come next, and the other keys. The last two results are cached."""
        keys = self._recent_keys.get((gone, count, owed))
        if keys is None:
            entries = self.entries_of(self.next_names(gone, count, owed))
            keys = entries, self.next_extras(gone, count, owed)
            if len(self._recent_keys) > 1:
                self._recent_keys = {}
            self._recent_keys[gone, count, owed] = keys
        return keys

    def measure(self) -> float:
        self._usable = sum(
            [1 << i for i, ways in enumerate(self.members) if ways and ways[0].node.cost < inf]
        )
        self.usable_extras = [extra for extra in self.extras if extra.option.node.cost < inf]
        if self.low > self._usable.bit_count() and self.usable_extras:
            few = [extra.key.few_texts(self.low + len(self.names)) for extra in self.usable_extras]
            others = {text + b'"' for texts in few for text in texts or ()}.difference(self.texts)
            if None not in few and self._usable.bit_count() + len(others) < self.low:
                return inf
        if self.is_counted:
            return 2 + self.way_out(0, 0, self.all_owed)[0]
        if self.required & ~self._usable:
            return inf
        return 2 + sum([self._cost((i, self.members[i][0])) for i in bits_of(self.required)])

    def passing(self, gone: int, index: int) -> int:
        """`gone` after the name with this index is written."""
        start = self._chain_starts[index] if self._skipped_are_lost else index
        return gone | (2 << index) - (1 << start)

    def next_count(self, count: int) -> int:
        return count + (self.high < inf or count < self.low)

    def can_close(self, gone: int, count: int, owed: int) -> bool:
        return not (self.required & ~gone or owed) and count >= self.low

    def next_names(self, gone: int, count: int, owed: int) -> int:
        available = self._usable & ~gone
        pending = self.required & ~gone
        blocking = self._blocking & ~gone
        allowed = available & self._loose
        for chain in self._chains:
            first = blocking & chain & -(blocking & chain)
            allowed |= available & chain & (2 * first - 1)
        if not (owed or count + 1 < self.low or count + 1 + pending.bit_count() > self.high):
            return allowed
        if not self.keeps_skipped:
            return sum(1 << i for i in bits_of(allowed) if self.next_values(i, gone, count, owed))
        # Only counts matter, so one name answers for the required, and one for the optional.
        kinds = filter(None, (allowed & pending, allowed & ~pending))
        return sum(k for k in kinds if self.next_values(k.bit_length() - 1, gone, count, owed))

    def next_values(self, index: int, gone: int, count: int, owed: int) -> list[Option]:
        """The options for the value of a name that is not gone, which leave a way to the end."""
        if not self.is_counted:
            return self.members[index]
        after = self.passing(gone, index)
        return [
            option
            for option in self.members[index]
            if option.node.cost < inf and self._can_end(after, count + 1, owed & ~option.meets)
        ]

    def next_extras(self, gone: int, count: int, owed: int) -> list[Extra]:
        if self._blocking & ~gone and not self.extras_anywhere:
            return []
        if not owed and self.high == inf:
            return self.usable_extras
        return [
            extra
            for extra in self.usable_extras
            if self._can_end(gone, count + 1, owed & ~extra.option.meets)
        ]

    def _can_end(self, gone: int, count: int, owed: int) -> bool:
        if owed:
            return self.way_out(gone, count, owed)[0] < inf
        return count + (self.required & ~gone).bit_count() <= self.high and bool(
            self.usable_extras or count + (self._usable & ~gone).bit_count() >= self.low
        )

    def next_choice(self, gone: int, count: int, owed: int) -> Choice | None:
        """The member to write next on the cheapest way to the end."""
        pending = self.required & ~gone
        if pending and not owed and count + pending.bit_count() >= self.low:
            index = (pending & -pending).bit_length() - 1
            return index, self.members[index][0]
        return self.way_out(gone, count, owed)[1]

    def way_out(self, gone: int, count: int, owed: int) -> tuple[float, Choice | None]:
        """The cost of the members that must still come, and the first of them. Greedy."""
        tick()
        if self.required & ~gone & ~self._usable:
            return inf, None
        named = {index: self.members[index][0] for index in bits_of(self.required & ~gone)}
        extras: list[Extra] = []
        available = self._usable & ~gone
        for option in named.values():
            owed &= ~option.meets
        while owed:
            choice = self._meeting(owed, available, named, count + len(extras))
            if choice is None:
                return inf, None
            if choice[0] is None:
                extras.append(choice[1])
                owed &= ~choice[1].option.meets
            else:
                named[choice[0]] = choice[1]
                owed &= ~choice[1].meets
        filler_cost = 0.0
        if (missing := self.low - count - len(named) - len(extras)) > 0:
            spare = [(i, self.members[i][0]) for i in bits_of(available) if i not in named]
            named.update(sorted(spare, key=self._cost)[:missing])
            if (missing := missing - len(spare)) > 0:
                if not self.usable_extras:
                    return inf, None
                extras.append(min(self.usable_extras, key=lambda extra: self._cost((None, extra))))
                filler_cost = (missing - 1) * self._cost((None, extras[-1]))
        choices: list[Choice] = [*sorted(named.items()), *((None, extra) for extra in extras)]
        if count + len(choices) > self.high:
            return inf, None
        return filler_cost + sum(map(self._cost, choices)), choices[0] if choices else None

    def _meeting(
        self, owed: int, available: int, named: dict[int, Option], others: int
    ) -> Choice | None:
        """A member that meets the first need: a new one, or one already chosen."""
        need, tight = owed & -owed, self.high < inf
        room = others + len(named) < self.high
        choices: list[Choice] = [
            (index, option)
            for index in (bits_of(available) if room else named)
            for option in self.members[index]
            if option.meets & need and not (index in named and named[index].meets & ~option.meets)
        ]
        if room:
            choices += ((None, extra) for extra in self.usable_extras if extra.option.meets & need)

        def rank(choice: Choice) -> tuple[int, float]:
            option = choice[1].option if choice[0] is None else choice[1]
            return -(option.meets & owed).bit_count() * tight, self._cost(choice)

        return min((c for c in choices if self._cost(c) < inf), key=rank, default=None)

    def _cost(self, choice: Choice) -> float:
        if choice[0] is None:
            return choice[1].key.measure() + choice[1].option.node.cost + 3
        return len(self.names[choice[0]]) + choice[1].node.cost + 4


def _is_cheap(need: Need) -> bool:
    """Whether a key meets it by not being one of some names, whatever its value."""
    key = need.key
    return (
        need.value.resolved is ALWAYS
        and isinstance(key, Atom)
        and all(isinstance(s, StringShape) and not s.patterns for s in key.shapes if s)
    )


def _enough_names(shape: ObjectShape) -> bool:
    """Whether the named keys alone can reach the least count and meet each need."""
    usable = [
        name
        for name, value in shape.properties.items()
        if not any(formula.resolved is NEVER for formula in value)
    ]
    return len(usable) >= shape.min_properties and all(
        any(satisfies((need.key,), name) for name in usable) for need in shape.needs
    )


def is_stray(shape: ObjectShape) -> bool:
    """Whether it needs keys that no `properties` lists, which only a negated schema asks for."""
    if not shape.lists_all():
        return False
    unlisted = shape.by_negation.difference(*shape.listings)
    return bool(unlisted) or bool(shape.needs and not _enough_names(shape))
