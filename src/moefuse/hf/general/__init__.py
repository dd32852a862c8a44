"""The general path: transformers' own layers around packed weights, under the engine."""
