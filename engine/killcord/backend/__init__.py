"""What the engine needs from a model, and llama.cpp behind it."""
