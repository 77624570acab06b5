"""A JSON value as a format."""

from collections.abc import Hashable, Iterable

from structgen.cursor.containers import Value
from structgen.cursor.spacing import Spacing
from structgen.cursor.state import State
from structgen.cursor.tags.formats import NOTHING, Format, choice
from structgen.cursor.tags.spans import Span
from structgen.schema.forms import Form, Node, NumberForm


class _Delimited(Format):
    """Values whose own text tells where they end."""

    def __init__(self, node: Node, space: Spacing) -> None:
        self._node = node
        self._space = space
        self.cost = node.cost

    def starts(self, following: State) -> State:
        return Value(self._space.start, self._node, following, root=True)

    def enter(self, following: State) -> State:
        return self.starts(following)

    def parts(self) -> Iterable[tuple[Hashable, float]]:
        return (self._node, 0), (self._space.after_separator.start, 0)


def json_value(forms: list[Form], space: Spacing) -> Format:
    """A number is a span here, since what follows it may begin as more of it would."""
    numbers = [Span(form, narrow=True) for form in forms if isinstance(form, NumberForm)]
    node = Node("", anything=False)
    node.forms = [form for form in forms if not isinstance(form, NumberForm)]
    if node.forms:
        node.cost = node.forms[0].cost
    return choice([*numbers, _Delimited(node, space) if node.forms else NOTHING])
