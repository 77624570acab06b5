"""What every host must make of a model that wants to write a given text."""

from dataclasses import dataclass, field

NOTE = {"type": "object", "properties": {"note": {"type": "string"}}, "required": ["note"]}
END = "</think>"


@dataclass
class Case:
    """`text` is the answer, or a pattern for it if the output is `steered`.

    One with `reasoning` has its prompt open the thinking.
    """

    writes: str
    constraint: dict
    text: str
    reasoning: str | None = None
    settings: dict = field(default_factory=dict)
    steered: bool = False
    refused: str | None = None


def closing(writes, max_tokens, text, **more):
    constraint = {"json": NOTE, "close_on_limit": True}
    return Case(writes, constraint, text, settings={"max_tokens": max_tokens}, **more)


LONG = " ".join(["word"] * 40)
CASES = {
    "plain": Case('{"note": "a"}', {"json": NOTE}, '{"note": "a"}'),
    "min_tokens holds the end back": Case(
        "ab", {"regex": "ab!?"}, "ab!", settings={"min_tokens": 3}
    ),
    "min_tokens gives way": Case("ab", {"regex": "ab"}, "ab", settings={"min_tokens": 9}),
    "a stop string in a value": Case(
        '{"note": "a;b"}', {"json": NOTE}, '{"note": "a;b"}', settings={"stop": [";"]}
    ),
    "a stop string at a valid end": Case(
        "a;bc;d", {"regex": "a;[a-z;]+"}, "a;bc", settings={"stop": [";"]}
    ),
    "a stop string inside a token": Case(
        "hello world", {"regex": "[a-z ]+"}, "hello wo", settings={"stop": ["rl"]}
    ),
    "reasoning": Case(f'Hm.{END}{{"note": "a"}}', {"json": NOTE}, '{"note": "a"}', "Hm."),
    "a blank line": Case(f'Hm.{END}\n\n{{"note": "a"}}', {"json": NOTE}, '{"note": "a"}', "Hm."),
    "a blank line before a choice": Case(f"Hm.{END}\n\nno", {"choice": ["yes", "no"]}, "no", "Hm."),
    "a blank line before free text": Case(f"Hm.{END}\n\nab", {"regex": "(?s).*"}, "ab", "Hm."),
    "an answer that begins with blanks": Case(
        f"Hm.{END}\n\nab", {"regex": "\n\nab"}, "\n\nab", "Hm."
    ),
    "a blank line, and then the answer's own": Case(
        f"Hm.{END}\n\n\nab", {"regex": "\nab"}, "\nab", "Hm."
    ),
    "an answer that spells the marker": Case(
        f'Hm.{END}{{"note": "{END}"}}', {"json": NOTE}, f'{{"note": "{END}"}}', "Hm."
    ),
    "an end while reasoning": Case("Hm.", {"choice": ["yes"]}, "yes", "Hm."),
    "a stop string while reasoning": Case(
        f"a;b{END}cd;e", {"regex": "[a-z;]+"}, "cd", "a;b", {"stop": [";"]}
    ),
    "closing with room to spare": closing('{"note": "a"}', 100, '{"note": "a"}'),
    "closing": closing(f'{{"note": "{LONG}"}}', 20, r'\{"note": "word [word ]*"\}', steered=True),
    "closing after reasoning": closing(LONG, 20, r'\{.*"note".*\}', reasoning="word", steered=True),
    "no room to end the reasoning": Case(
        "Hm.",
        {"choice": ["x"], "close_on_limit": True},
        "",
        "",
        {"max_tokens": 2},
        refused="closing the reasoning",
    ),
}
