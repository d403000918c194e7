"""How predictable a text is: Shannon's entropies and game, Taylor's cloze, and readability formulas."""
