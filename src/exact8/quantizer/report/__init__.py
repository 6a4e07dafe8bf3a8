"""Words and charts for a comparison. The terminal and the page share the words."""
