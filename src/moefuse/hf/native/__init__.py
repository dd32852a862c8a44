"""The native CPU step behind a model's `forward`, for callers that keep a cache of their own."""
