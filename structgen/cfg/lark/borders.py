"""Enforces look-around that sees one character beside its terminal, without the look-around.

Looking ahead becomes a ban on the next character. Where the ban depends on the text matched, the
terminal is split into a choice. Looking behind is settled from the terminals that may come before.
"""

from functools import cache, reduce

from structgen.cfg import regular, rules, states
from structgen.cfg.lark.order import Order
from structgen.cfg.rules import Either, Expr, Json, Terminal, Tokens
from structgen.cfg.syntax import Cfg
from structgen.lazy import lazy
from structgen.regex import charsets, terms
from structgen.regex.automaton import Automaton, Char
from structgen.regex.charsets import Ranges
from structgen.regex.patterns import PatternError
from structgen.regex.terms import NOTHING, Term

# A terminal's texts, by the characters that may not follow them and whether the end may.
_Pieces = dict[tuple[Ranges, bool], Term]


def settle_borders(cfg: Cfg) -> list[Terminal]:
    """Call it once greed has set the bans. Returns the terminals that it leaves as they were."""
    used = [leaf for leaf in rules.all_leaves(cfg.rules) if isinstance(leaf, Terminal)]
    if looking := [each for each in used if _looks_outside(each)]:
        borders = _Borders(cfg, used)
        looking = [each for each in looking if not borders.settle(each)]
        choices = borders.choices()
        for name, body in cfg.rules.items():
            cfg.rules[name] = rules.map_leaves(body, lambda leaf: choices.get(leaf, leaf))
    return looking + [each for each in cfg.ignored if _looks_outside(each)]


def _looks_outside(terminal: Terminal) -> bool:
    return isinstance(terminal.leaf, Term) and regular.looks_outside(terminal.leaf)


class _Borders:
    def __init__(self, cfg: Cfg, used: list[Terminal]) -> None:
        self._cfg = cfg
        self._used = used
        self._order = Order(cfg.rules)
        self._after = cache(self._order.after)
        self._by_previous = cache(_by_previous)
        self._first = cache(_first_of)
        self._last = cache(_last_of)
        self._options: dict[Terminal, list[Terminal]] = {}
        self._kept_apart: dict[tuple[Terminal, Ranges, Ranges], None] = {}

    @lazy
    def _before(self) -> dict[Terminal, list[Terminal]]:
        found = {each: [*self._cfg.ignored] for each in self._used}
        for each in self._used:
            for following in self._after(each):
                found[following].append(each)
        return found

    def settle(self, terminal: Terminal) -> bool:
        """False if bans cannot say what the look-around does."""
        if (cases := self._by_previous(terminal.leaf, terminal.banned)) is None:
            return False
        at_start, *others = (pieces for _, pieces in cases)
        chosen = at_start or next(filter(None, others), {})
        usable = {key: term for key, term in chosen.items() if self._is_usable(terminal, *key)}
        if not all(may_end or self._has_text_next(terminal) for _, may_end in usable):
            return False
        if chosen != at_start and terminal in self._order.first():
            return False
        odd = charsets.union(span for ranges, each in cases if each != chosen for span in ranges)
        texts = terms.alt(term for _, pieces in cases for term in pieces.values())
        if odd and not self._keep_apart(terminal, odd, regular.first_characters(texts)):
            return False
        self._options[terminal] = [Terminal(term, banned) for (banned, _), term in usable.items()]
        return True

    def choices(self) -> dict[object, Expr]:
        """What stands for each terminal that has changed."""
        for terminal, last, first in self._kept_apart:
            options = self._options.get(terminal, [terminal])
            self._options[terminal] = [x for each in options for x in _split(each, last, first)]
        for terminal, options in self._options.items():
            self._cfg.has_dead_ends |= any(
                self._is_banned(following, each.banned)
                for each in options
                if each.banned != terminal.banned
                for following in self._after(terminal)
            )
        return {
            terminal: Either(tuple(options)) if options[1:] else (*options, Terminal(NOTHING))[0]
            for terminal, options in self._options.items()
        }

    def _is_banned(self, terminal: Terminal, banned: Ranges) -> bool:
        first = self._first(terminal.leaf)
        return bool(first) and charsets.intersection(first, banned) == first

    def _is_usable(self, terminal: Terminal, banned: Ranges, may_end: bool) -> bool:
        following = (*self._after(terminal), *self._cfg.ignored)
        goes_on = not all(self._is_banned(each, banned) for each in following)
        return goes_on or (may_end and self._order.may_be_last(terminal))

    def _has_text_next(self, terminal: Terminal) -> bool:
        """No ban keeps out the end of the text, or a token."""
        is_text = all(self._first(each.leaf) for each in self._after(terminal))
        return is_text and not self._order.may_be_last(terminal)

    def _keep_apart(self, terminal: Terminal, odd: Ranges, first: Ranges) -> bool:
        """See to it that the terminal never follows an `odd` character, if that loses no text."""
        found = []
        for before in self._before[terminal]:
            last = charsets.intersection(self._last(before.leaf), odd)
            if not last or _holds(self._sure_ban(before), first):
                continue
            if before in self._cfg.ignored or not isinstance(before.leaf, Term):
                return False
            for other in (*self._after(before), *self._cfg.ignored):
                starts_alike = charsets.intersection(self._first(other.leaf), first)
                if starts_alike and not _holds(self._never_after(other), last):
                    return False
            found.append((before, last, first))
        self._kept_apart.update(dict.fromkeys(found))
        return True

    def _never_after(self, terminal: Terminal) -> Ranges:
        cases = self._cases(terminal)
        return charsets.union(span for ranges, pieces in cases if not pieces for span in ranges)

    def _cases(self, terminal: Terminal) -> list[tuple[Ranges, _Pieces]]:
        cases = _looks_outside(terminal) and self._by_previous(terminal.leaf, terminal.banned)
        return cases or []

    def _sure_ban(self, terminal: Terminal) -> Ranges:
        """What may follow none of its texts."""
        bans = [banned for _, pieces in self._cases(terminal) for banned, _ in pieces]
        return reduce(charsets.intersection, bans) if bans else terminal.banned


def _split(terminal: Terminal, last: Ranges, banned: Ranges) -> list[Terminal]:
    """Its texts that end in one of `last` also ban these."""
    term, more = terminal.leaf, charsets.union(terminal.banned + banned)
    assert isinstance(term, Term)
    if _holds(last, regular.last_characters(term)):
        return [Terminal(term, more)]
    ending = terms.cat(terms.ANYTHING, terms.chars(last))
    if not term.plain:  # It could not be settled, and must stay whole.
        looks = terms.behind(terms.negate(ending))
        return [Terminal(term, more), Terminal(terms.cat(term, looks), terminal.banned)]
    sides = (ending, more), (terms.negate(ending), terminal.banned)
    return [Terminal(states.plain(terms.both((term, side))), ban) for side, ban in sides]


def _holds(outer: Ranges, inner: Ranges) -> bool:
    return charsets.intersection(outer, inner) == inner


def _first_of(leaf: Term | Tokens | Json) -> Ranges:
    if isinstance(leaf, Term):
        leaf = regular.without_looking_outside(leaf)
    return regular.first_of(leaf)


def _last_of(leaf: object) -> Ranges:
    return regular.last_characters(leaf) if isinstance(leaf, Term) else charsets.EVERY


def _by_previous(term: Term, banned: Ranges) -> list[tuple[Ranges, _Pieces]] | None:
    """The pieces at the start of the text, and then after each class of characters."""
    if not term.least or any(regular.reach(past, terms.Op.BEHIND) > 1 for past in term.behind):
        return None
    starts: list[tuple[Ranges, Char]] = [((), Automaton(term).start)]
    if term.behind:
        starts += regular.moves(Automaton(terms.cat(terms.ANY, term)).start)
    try:
        return [(previous, _pieces(start, banned)) for previous, start in starts]
    except PatternError:
        return None


def _pieces(start: Char, banned: Ranges) -> _Pieces:
    table = states.table_from(start)
    groups: dict[tuple[Ranges, bool], set[Char]] = {}
    free = charsets.complement(banned)
    for state in table:
        allowed, undecided = state.followers()
        if charsets.intersection(undecided, free):
            raise PatternError("it looks more than a character past its end")
        if (allowed := charsets.intersection(allowed, free)) or state.accepting:
            groups.setdefault((charsets.complement(allowed), state.accepting), set()).add(state)
    return {key: states.ending_in(table, ends) for key, ends in groups.items()}
