"""`killcord bench`: the same workloads against several servers in turn. docs/bench.md is its manual."""
