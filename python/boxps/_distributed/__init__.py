"""One table on the ranks of a `torchrun` job. `docs/guide/distributed.md` describes it."""
