"""The values that the scheduler is tuned by. It measures costs as it runs; these say what to do then."""

# Whose turn it is

# Prompts whose lengths differ by less than this many tokens keep their order of arrival.
SHORT_PROMPT = 128
# The shortest prompt goes first, but the oldest is passed over only this often in a row, so none starves.
MOST_PASSES = 3
# Cells kept free for each running sequence, so that admitting one does not at once pause another.
HEADROOM = 32
# Prompts found too large for the pool in one step, so that a long queue does not slow the streams.
MOST_REFUSALS = 16

# How large a batch is

# Smaller batches use no device well. Larger ones are doublings of this.
SMALLEST_BATCH = 64
# A batch may grow to this many times the step's target while that makes its tokens cheaper.
STRETCH = 3.5
# It doubles within that if the last doubling saved the first share of a token's time, and beyond that if it
# saved the second, as where each batch moves the weights to a GPU.
WORTH_STRETCHING, WORTH_ANY_WAIT = 0.05, 0.25
# On the CPU a mixed batch takes every token past the cells of all. Beyond this many that the prompt does not
# share, that costs more than a second pass through the weights, so streams and prompts take turns.
MOST_FOREIGN_CELLS = 1024

# How time is shared

# Seconds for the streams, for each one that prompts take. Small, since a prompt shows nothing until done.
STREAMS_SHARE = 0.1
# The most that streams are owed. It is also the longest that they hold a long prompt back.
MOST_OWED_SECONDS = 0.5
# Of ordinary steps after a long one was interrupted, so that little work is ever thrown away.
CALM_SECONDS = 5.0

# How costs are measured

# Pairs of steps whose median decides between two ways, so that one disturbed step does not.
TRIALS = 3
# Tokens into a prompt. Deeper, half a tile is slow for a reason that says nothing of larger batches.
SHALLOW = 512
# Steps after which such a decision is made anew, since the load and the machine change.
STEPS_BETWEEN_TRIALS = 512
# Steps for which a crowd must have come or gone, since llama.cpp plans its memory anew for shortlists.
SHORTLIST_PATIENCE = 16
