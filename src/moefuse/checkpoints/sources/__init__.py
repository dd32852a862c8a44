"""Where a checkpoint's files come from: a folder or the hub, and which of them hold weights."""
