"""The HTML report: one page, with no script and nothing to fetch."""
