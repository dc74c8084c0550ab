"""One table on the ranks of a `torchrun` job. `docs/distributed.md` describes it."""
