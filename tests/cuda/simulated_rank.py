"""A spawned rank whose kernels run in the simulator."""

from tokenloom.executor import spawned_rank

import ptxsim

ptxsim.install()
spawned_rank.main()
