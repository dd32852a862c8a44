"""The engine that runs a model for every command."""
