"""The only user of llama_cpp."""

import os

# The compute threads wait for each other hundreds of times in a step. GNU's OpenMP spins for milliseconds
# at each, so a step takes seconds once two of them share a core. This is about what waking a thread costs.
# It is read when the library loads, and there is no other way to set it.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "4000")
