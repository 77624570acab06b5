"""A backend from outside the project that takes nothing but structural tags."""

from structgen_backends.xgrammar import XGrammarBackend


class TagsOnly(XGrammarBackend):
    kinds = frozenset({"structural_tag"})
