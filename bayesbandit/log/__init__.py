"""Logs as people have them: read a table, and turn its cells into checked rows."""
