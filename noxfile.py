"""Development tasks. They install the versions in constraints.txt."""

import os
import re
import sys
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["tests", "slow", "lint", "types", "docs", "peers", "triton", "recipes"]
nox.options.sessions += ["installed"]
nox.options.reuse_venv = "yes"

ROOT = Path(__file__).parent
SHARED = ROOT / ".nox/shared"
TESTING = "pytest", "pytest-xdist", "hypothesis", "scikit-learn"
# Tests of one file share their fixtures, which launch whole jobs. In their own order, the quick
# files come last, so both workers end together.
ON_TWO_CORES = "--numprocesses=2", "--dist=loadfile", "--no-loadscope-reorder"
# Most of torch is never imported, so Python compiles what it needs. Idle threads would hold up the
# other worker.
PIP = "--quiet", "--no-compile", "--constraint", str(ROOT / "constraints.txt")
ENV = {"PYTHONDONTWRITEBYTECODE": "", "OMP_WAIT_POLICY": "passive"}

# Installing torch takes longer than most sessions, so they share one environment.
shared = nox.session(venv_backend="none")


def run(session, program, *arguments, **env):
    scripts = SHARED / ("Scripts" if os.name == "nt" else "bin")
    session.run(scripts / program, *arguments, env=ENV | env)


def install(session, *packages):
    if not (SHARED / "ready").exists():
        session.run(sys.executable, "-m", "venv", SHARED)
        run(session, "pip", "install", *PIP, "--editable", ".[fast,folders,plot]", *TESTING)
        (SHARED / "ready").touch()
    if packages:
        run(session, "pip", "install", *PIP, *packages)


def install_peers(session):
    install(
        session, "surface-distance", "monai", "pyquaternion", "pycocotools", "scikit-image", "six"
    )
    # Their scoring needs few of their dependencies.
    install(
        session,
        "--no-deps",
        "medpy",
        "cityscapesscripts",
        "stardist",
        "csbdeep",
        "panopticapi-lite",
    )


@shared
def demo(session):
    """Classify and segment handwritten digits, and score the masks."""
    install(session)
    run(session, "python", "docs/examples/digits.py", *session.posargs)


@shared
def tests(session):
    """Run the suite, with the examples in the docs. Further arguments go to pytest."""
    install(session, "lightning")
    run(session, "pytest", *ON_TWO_CORES, *session.posargs)


@shared
def slow(session):
    """Run the demo, and a sample of the simulation of error bars."""
    install(session)
    files = "tests/manual/test_docs.py", "tests/reports/test_comparison.py"
    run(session, "pytest", "-m", "slow", *files, OMP_NUM_THREADS="1")


@shared
def lint(session):
    """Run ruff on all code, and check the package's layers."""
    install(session, "ruff", "import-linter")
    run(session, "lint-imports", "--no-cache")
    run(session, "ruff", "check")
    run(session, "ruff", "format", "--check")


@shared
def types(session):
    """Run mypy on the package."""
    install(session, "mypy", "types-tqdm")
    run(session, "mypy")


@shared
def docs(session):
    """Build the manual and the reference into build/docs. A broken link fails."""
    install(session, "sphinx", "myst-parser", "furo")
    run(session, "sphinx-build", "-q", "--fail-on-warning", "--fresh-env", "docs", "build/docs")


@shared
def peers(session):
    """Compare surfaces, objects and protocols with the packages that set their rules."""
    install_peers(session)
    protocols = "tests/readers/test_folder_protocols.py"
    official = "cityscapesscripts.evaluation.evalPixelLevelSemanticLabeling"
    run(session, "python", "-c", f"import {official}")  # Or else its test would skip.
    run(session, "pytest", "tests/peers", f"{protocols}::test_cityscapes_against_its_own_scripts")


@shared
def triton(session):
    """Compile the fused kernels for GPUs and run them in the interpreter, and on a GPU if any."""
    install(session, "triton")
    fused, *others = (f"tests/kernels/test_{name}.py" for name in ("fused", "gpu_code", "cuda"))
    run(session, "pytest", fused, *others)
    run(session, "pytest", "--numprocesses=2", fused, TRITON_INTERPRET="1")


@shared
def recipes(session):
    """Run the scripts of docs/recipes.md in Lightning, transformers and Accelerate."""
    install(session, "lightning", "transformers", "accelerate")
    run(session, "pytest", "tests/manual/test_recipes.py")


@nox.session(reuse_venv=False)
def installed(session):
    """Use the wheel, with each extra, and then the last commit, outside the checkout."""
    with tempfile.TemporaryDirectory() as folder:
        session.install(*PIP, "build")
        session.run("python", "-m", "build", "--outdir", folder, silent=True)
        wheel, commit = next(Path(folder).glob("*.whl")).as_uri(), f"git+{ROOT.as_uri()}"
        choices = [(extra, wheel) for extra in ("", "plot", "fast,folders")]
        for extras, url in [*choices, ("fast,folders,plot", commit)]:
            session.run("pip", "uninstall", "--yes", "deepml", "numba", "matplotlib", silent=True)
            session.install(*PIP, f"deepml[{extras}] @ {url}", env=ENV)
            with session.chdir(folder):
                session.run("python", "-I", ROOT / "tests/support/installed.py", extras, env=ENV)


@nox.session(python="3.10")
def oldest(session):
    """Run the suite on the lowest versions that pyproject.toml admits."""
    floors = re.findall(r'"([\w-]+)>=([\d.]+)', (ROOT / "pyproject.toml").read_text())
    pins = [f"{name}=={version}" for name, version in floors if name not in ("hatchling", "triton")]
    session.install("--quiet", "--editable", ".", *pins, *TESTING, "lightning")
    session.run("pytest", *ON_TWO_CORES, *session.posargs, env=ENV)


@shared
def benchmarks(session):
    """Print the tables of docs/performance.md. Try `-- --help`."""
    install(session, "torcheval", "pytorch-ignite")
    if "cuda" in session.posargs:
        install(session, "triton")
    else:
        install_peers(session)
        install(session, "lightning", "hotcoco", "ultrafast-pycocotools")
    run(session, "python", "-m", "benchmarks", *session.posargs)
