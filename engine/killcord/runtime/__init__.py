"""The engine: where trio meets the worker thread."""
