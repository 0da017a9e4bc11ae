"""How objects become samples, a module for each format. `choose` picks one, and `base` says what they share.

Everything is checked when a dataset is opened, so that training never guesses and never skips in silence.
"""
