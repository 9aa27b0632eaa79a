"""What can stand in place of a token. Kept apart, so that the scheduler needs no torch."""

NOT_A_NUMBER = -1
ALL_BANNED = -2
NOT_YET_READ = -3  # in a step: the token that its row draws in the step before, which is still on the device

NO_SLOT = -1  # in place of an adapter
