"""One abstract interpretation of where each value lives. docs/rules.md explains it."""
