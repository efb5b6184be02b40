"""Build the native data plane where that is possible. The rest of the build is in pyproject.toml."""

import os
import sysconfig
from glob import glob

from setuptools import Extension, setup

FRAME_LAYER = [f"secoc/c/src/{name}.c" for name in ("bytes", "crypto", "freshness", "pdu")]
# Free-threaded Python has no stable ABI, so there the wheel is for that version alone.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

pump = Extension(
    "secoc.native._pump",
    sources=[*sorted(glob("secoc/native/c/*.c")), *FRAME_LAYER, "secoc/c/ports/aes_openssl.c"],
    depends=[*glob("secoc/native/c/*.h"), *glob("secoc/c/**/*.h", recursive=True)],
    include_dirs=["secoc/native/c", "secoc/c/include", "secoc/c/src", "secoc/c/ports"],
    define_macros=[("_GNU_SOURCE", "1")],
    extra_compile_args=["-std=c11", "-fvisibility=hidden"],
    libraries=["crypto", "pthread"],
    py_limited_api=STABLE_ABI,
    optional=True,  # with no compiler, or no headers of Python and OpenSSL, the Python plane does the work
)

if os.environ.get("SECOC_PURE_PYTHON"):  # for a wheel that suits any CPU
    setup()
else:
    setup(ext_modules=[pump], options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {})
