"""The only user of llama_cpp."""
