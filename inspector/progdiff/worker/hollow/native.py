"""Building kernels.cc for the Paddle that is installed, and loading it."""

import ctypes
import os
import tempfile
from pathlib import Path

import paddle

from progdiff.worker.ops import tensors

#: A tensor of floats with more elements has no values.
MOST_REAL_ELEMENTS = 2**14
#: Paddle keeps each kernel's address private.
_FLAGS = ["-std=c++17", "-O1", "-g0", "-w", "-fno-access-control"]


def main(arguments: list[str]) -> None:
    """Builds the library at the path that is given. Two builds at once do each other no harm."""
    from paddle.utils.cpp_extension import CppExtension, setup

    target = Path(arguments[1])
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        os.chdir(scratch)
        os.environ["PADDLE_EXTENSION_DIR"] = scratch
        source = Path("kernels.cc")
        source.write_bytes(Path(__file__).with_name(source.name).read_bytes())
        extension = CppExtension([str(source)], extra_compile_args=_FLAGS)
        setup(name="hollow", ext_modules=extension, script_args=["build_ext", "--build-lib", "built"])
        max(Path("built").rglob("*.so"), key=os.path.getsize).replace(target)


def make_kernels_hollow(library: str) -> None:
    folder = Path(paddle.__file__).parent
    own = [bytes(path) for path in (*folder.glob("libs/libphi*.so"), folder / "base" / "libpaddle.so")]
    paths = (ctypes.c_char_p * (len(own) + 1))(*own, None)
    ctypes.CDLL(library).make_kernels_hollow(ctypes.c_int64(MOST_REAL_ELEMENTS), paths)
    tensors.most_real_elements = MOST_REAL_ELEMENTS
