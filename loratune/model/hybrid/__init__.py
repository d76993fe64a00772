"""The layers of a hybrid model that mix tokens by a convolution or a recurrence, in place of attention."""
