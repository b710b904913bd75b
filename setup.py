"""Maps the three source folders into the `layerlag` namespace and builds the C extension."""

from pathlib import Path

from setuptools import Extension, find_packages, setup

FOLDERS = ("kernels", "probes", "diagnose")
C_SOURCES = Path("kernels/csrc")

native = Extension(
    "layerlag.kernels._native",
    sources=sorted(str(path) for path in C_SOURCES.rglob("*.c")),
    depends=sorted(str(path) for path in C_SOURCES.rglob("*.h")),
    include_dirs=[str(C_SOURCES)],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    # Never -ffast-math: a library built with it can turn on flush-to-zero when it loads.
    extra_compile_args=["-O3", "-g0", "-std=gnu11", "-ffp-contract=fast", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread"],
)

setup(
    packages=[f"layerlag.{name}" for name in find_packages() if name.split(".")[0] in FOLDERS],
    package_dir={f"layerlag.{folder}": folder for folder in FOLDERS},
    package_data={"": ["py.typed", "*.pyi", "*.cl", "*.html", "*.css", "*.js"]},
    include_package_data=False,
    ext_modules=[native],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
