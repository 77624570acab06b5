"""Text that goes on until a trigger, and the calls that the triggers begin."""

from collections.abc import Callable, Collection, Mapping
from math import inf

from structgen.cursor.tags.formats import Format, choice, optional, repeat, sequence
from structgen.cursor.tags.spans import Span, span
from structgen.memo import memoized
from structgen.regex import terms
from structgen.regex.spellings import Spelling
from structgen.regex.strings import containing, text_of
from structgen.regex.terms import ANY, ANYTHING
from structgen.schema.forms import ScalarForm


@memoized(256)
def free_text(stops: frozenset[str], max_chars: float = inf, max_tokens: float = inf) -> Span:
    lexeme = text_of(ANYTHING, Spelling.BARE, containing(terms.words(stops)))
    return Span(ScalarForm(lexeme, False, 0, max_chars), markers=True, max_tokens=max_tokens)


def overlap(triggers: Collection[str], stops: Collection[str]) -> bool:
    """Whether a stop can end part of the way through a trigger.

    If none can, text without stops followed by a trigger has that trigger as its first stop.
    """
    endings = {stop[cut:] for stop in stops for cut in range(1, len(stop))}
    for trigger in triggers:
        if any(trigger[:cut] in endings for cut in range(1, len(trigger))):
            return True
        if any(stop in trigger[:-1] for stop in stops):
            return True
    return False


def text_then_calls(text: Format, calls: Format, *, loop: bool) -> Format:
    return sequence(text, repeat(sequence(calls, text), 0, inf) if loop else optional(calls))


def through_trigger(trigger: str, stops: Collection[str]) -> Format:
    """Text that ends with the trigger, and in which no stop ends earlier."""
    early = terms.cat(ANYTHING, terms.words(stops), ANY, ANYTHING)
    return span(terms.both((terms.cat(ANYTHING, terms.words([trigger])), terms.negate(early))))


def overlapping_calls(
    text: Format,
    rests: Mapping[str, Format],
    stops: Collection[str],
    keep: Callable[[Format], Format],
    *,
    loop: bool,
) -> Format:
    """`text_then_calls` where stops overlap. `rests` are what follows each trigger."""
    calls = choice(
        sequence(keep(through_trigger(trigger, stops)), rest) for trigger, rest in rests.items()
    )
    return sequence(repeat(calls, 0, inf), text) if loop else choice([calls, text])
