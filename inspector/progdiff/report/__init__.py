"""Results in words. Each report is built once as a Document, which text, Markdown, HTML and the TUI all render."""
