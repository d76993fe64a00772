"""The ops by which a hybrid model's other layers mix tokens, in place of attention."""
