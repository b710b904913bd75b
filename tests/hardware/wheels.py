"""Makes the folder of wheels for `make hardware`, and installs from it without a network.

As a program, it takes the folder to fill and the Python version of the machine that will use it.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
_PACKAGES = ("kernels", "probes", "diagnose")
_TOOLS = ("pytest>=8", "hypothesis", "pyopencl>=2024.1")
# These are 45 MB, so the other machine must have them already.
_LEFT_OUT = ("numpy", "onnxruntime")
_DIGEST_FILE = "sources.sha256"


def make(folder, python_version):
    """layerlag's wheel holds the compiled C code, so the other machine needs no compiler to install it."""
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "-q"]
    digest = _source_digest()
    with tempfile.TemporaryDirectory() as scratch:
        # Building from a copy keeps the files of earlier builds out of the wheel.
        source, made = Path(scratch, "source"), Path(scratch, "wheels")
        for name in _PACKAGES:
            shutil.copytree(CHECKOUT / name, source / name, ignore=shutil.ignore_patterns("*.so"))
        for name in ("pyproject.toml", "setup.py", "README.md"):
            shutil.copy(CHECKOUT / name, source)
        subprocess.run([*pip, "wheel", "--no-deps", "-w", made, source], check=True)
        wanted = *made.glob("layerlag-*.whl"), *_TOOLS, "pip"
        options = "--only-binary=:all:", "--python-version", python_version, "-d", made
        subprocess.run([*pip, "download", *options, *wanted], check=True)

        folder.mkdir(parents=True, exist_ok=True)
        for wheel in made.glob("*.whl"):
            if (project := wheel.name.split("-")[0]) not in _LEFT_OUT:
                for older in folder.glob(f"{project}-*.whl"):
                    older.unlink()
                shutil.copy(wheel, folder)
    (folder / _DIGEST_FILE).write_text(digest)
    megabytes = sum(path.stat().st_size for path in folder.glob("*.whl")) / 1e6
    print(f"{folder} has {megabytes:.0f} MB of wheels for Python {python_version}.")


def install(log, folder, target):
    """Install layerlag, and whichever wheels this Python lacks, into `target` and nowhere else."""
    if not (folder / _DIGEST_FILE).exists():
        raise FileNotFoundError(f"{folder} has no wheels. Run `make wheels` on a machine with a network.")
    (layerlag,), (pip_wheel,) = folder.glob("layerlag-*.whl"), folder.glob("pip-*.whl")
    # pip runs from its wheel, since not every environment has it. No setting of the user's may add an index.
    pip = [sys.executable, pip_wheel / "pip", "--isolated", "--disable-pip-version-check", "install", "-q"]
    pip += ["--no-index", "--no-cache-dir", "--find-links", folder]
    environment = os.environ | {"PIP_CONFIG_FILE": os.devnull}
    plan = subprocess.check_output([*pip, "--dry-run", "--report", "-", layerlag, *_TOOLS], env=environment)
    projects = [entry["metadata"] for entry in json.loads(plan)["install"]]
    missing = sorted(f"{each['name']}=={each['version']}" for each in projects if each["name"] != "layerlag")
    options = "--no-deps", "--no-compile", "--root-user-action=ignore", "--target", target
    subprocess.run([*pip, *options, layerlag, *missing], check=True, env=environment)
    log.add("wheels", installed=missing)
    if (folder / _DIGEST_FILE).read_text() != _source_digest():
        error = "The source has changed since `make wheels`, so the other parts check the older source."
        log.add("source", error=error)


def _source_digest():
    files = [path for name in _PACKAGES for path in sorted((CHECKOUT / name).rglob("*"))]
    sources = (path.read_bytes() for path in files if path.suffix in (".py", ".c", ".h", ".cl"))
    return hashlib.sha256(b"".join(sources)).hexdigest()


if __name__ == "__main__":
    make(Path(sys.argv[1]), sys.argv[2])
