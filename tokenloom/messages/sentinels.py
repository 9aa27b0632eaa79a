"""Values that stand in place of a token or an adapter. The kernels share them with the scheduler."""

NOT_A_NUMBER = -1  # in a result: the logits held a NaN
ALL_BANNED = -2  # in a result: no token was allowed
NOT_YET_READ = -3  # in a step: the token that its row draws in the step before, which is still on the device

NO_SLOT = -1  # in place of an adapter
NO_STATE = -1  # in place of the number of a recurrent state
