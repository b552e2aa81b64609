"""`make bench`. docs/reference/performance.md gives the method."""
