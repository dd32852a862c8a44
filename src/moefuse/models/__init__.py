"""What a model computes: the family table, and the modules that replace stock ones."""
