"""What users read: summaries, DataTrees and diagnostics."""
