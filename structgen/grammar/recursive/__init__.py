"""GBNF, Lark and structural tags, which run wholly on a backend, and what backends share."""
