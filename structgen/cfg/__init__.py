"""Context-free grammars: GBNF and Lark."""
