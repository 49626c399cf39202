"""How each kind of evaluation set is scored."""
