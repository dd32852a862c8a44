"""Text from a checkpoint on its way to a person."""


def printable(text: object) -> str:
    """With escapes for whatever could drive a terminal, start a line or reorder one."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))
