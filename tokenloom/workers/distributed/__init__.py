"""How ranks find and talk to each other: launchers, MPI and NCCL."""
