"""What the sampling kernel gives in place of a token. Kept apart, so that the scheduler needs no torch."""

NOT_A_NUMBER = -1
ALL_BANNED = -2
