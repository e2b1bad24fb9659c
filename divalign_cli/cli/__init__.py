"""The Typer commands: each parses its options, calls one API function and renders the result."""
