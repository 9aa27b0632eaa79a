"""A spawned rank whose kernels run in the simulator."""

from tokenloom.workers import spawned_rank

import ptxsim

ptxsim.install()
spawned_rank.main()
