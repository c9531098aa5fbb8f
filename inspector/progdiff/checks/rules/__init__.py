"""One rule per file. Each defines RULE, and has an entry in docs/rules.md."""
