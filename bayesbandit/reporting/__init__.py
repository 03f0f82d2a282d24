"""What users read: summaries, DataTrees, diagnostics, plots and HTML."""
