"""Lets an older Triton's interpreter run beside a newer NumPy."""

import importlib.metadata
import os

from packaging.version import Version


def mend_interpreter():
    """Triton 3.6 takes a loop's bound as `int(array)`, with one element in one dimension.

    NumPy refuses that from 2.4 on, so no kernel could loop to a bound known only at run time.
    Triton 3.9 has the fix. Compiled kernels are not affected.
    """
    try:
        is_old = Version(importlib.metadata.version("triton")) < Version("3.9")
    except importlib.metadata.PackageNotFoundError:
        return
    if not is_old or not os.environ.get("TRITON_INTERPRET"):
        return
    from triton.runtime import interpreter

    stock = interpreter._patch_lang_tensor

    def patch_tensor(tensor, scope):
        stock(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor
