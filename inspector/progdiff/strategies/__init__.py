"""One file per strategy: its switches, the marks it leaves in a program, and what it promises."""
