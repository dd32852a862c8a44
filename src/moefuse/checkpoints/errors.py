"""The one error that a bad checkpoint raises."""


class CheckpointError(Exception):
    """A checkpoint is damaged, incomplete, or in a form that moefuse does not run."""

    __module__ = "moefuse"


def one_line(error: BaseException) -> str:
    """Another library's message, fit to be quoted in ours."""
    return " ".join(str(error).split()) or type(error).__name__
