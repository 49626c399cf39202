"""Results as JSON, tables, plots and a page."""
