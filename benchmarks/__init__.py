"""Speed measurements. docs/performance.md gives the commands and the figures."""
