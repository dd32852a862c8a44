"""The one error that a bad checkpoint raises."""

from moefuse.terminal import printable


class CheckpointError(Exception):
    """A checkpoint is damaged, incomplete, or in a form that moefuse does not run."""

    __module__ = "moefuse"

    def __str__(self) -> str:
        return printable(super().__str__())  # it quotes names that the checkpoint's maker chose


def one_line(error: BaseException) -> str:
    """Another library's message, fit to be quoted in ours."""
    return " ".join(str(error).split()) or type(error).__name__
