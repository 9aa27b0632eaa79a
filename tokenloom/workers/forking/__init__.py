"""Starts spawned ranks quickly, by forking them from a process that has already imported torch.

    caller ─┬─ fork server ─── rank      the server forks the rank, and tells its proxy how it ended
            └─ proxy                     one for each rank; with several ranks, mpiexec starts the proxies

The caller's side is `executor/launch/fork_servers.py`.
"""
