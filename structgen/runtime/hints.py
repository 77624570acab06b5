"""A refusal's hint, reworded for callers who cannot use Python's keywords or the command line."""

import re
from collections.abc import Callable

from structgen.params import OPTIONS

_FLAG = re.compile(r" \(--[\w-]+\)")
_KEYWORD = re.compile(rf"(?:(?:pass|use|set) )?\b({'|'.join(OPTIONS)})=(True|False|'[\w-]*')")
_VARIABLE = re.compile(r"raise (STRUCTGEN_\w+)")


def reworded(hint: str, setting: Callable[[str, str], str]) -> str:
    """`setting` says how to give an option a value, which comes as a Python literal."""
    return _KEYWORD.sub(lambda match: setting(match[1], match[2]), _FLAG.sub("", hint))


def for_http(hint: str, prefix: str) -> str:
    """An option's field in a request is its name after the `prefix`."""

    def setting(name: str, literal: str) -> str:
        value = literal.replace("'", '"') if "'" in literal else literal.lower()
        return f"set {prefix}{name} to {value}"

    return _VARIABLE.sub(r"have the server's \1 raised", reworded(hint, setting))
