"""Builds the C kernel. All other metadata is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

kernel = Path("src/stoker/format/kernel")

setup(
    ext_modules=[
        Extension(
            "stoker.format._kernel",
            sources=sorted(map(str, kernel.glob("*.c"))),
            depends=sorted(map(str, kernel.glob("*.h"))),
            extra_compile_args=["-O3", "-std=c11", "-Wall", "-fvisibility=hidden"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
