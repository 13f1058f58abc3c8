"""Development tasks. They install the versions in constraints.txt."""

import re
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests", "recipes", "peers", "docs", "triton", "installed"]
nox.options.reuse_venv = "yes"

ROOT = Path(__file__).parent
TESTING = "pytest", "pytest-xdist", "hypothesis", "scikit-learn"
# Tests of one file share their fixtures, which launch whole jobs.
ON_TWO_CORES = "--numprocesses=2", "--dist=loadfile"
NO_SPINNING = {"OMP_WAIT_POLICY": "passive"}  # Idle threads would hold up the other worker.
SURFACE_PEERS = "surface-distance", "monai"


def install(session, *packages):
    session.install("--quiet", "--constraint", str(ROOT / "constraints.txt"), *packages)


@nox.session
def demo(session):
    """Classify and segment handwritten digits, and score the masks."""
    install(session, "--editable", ".[fast,folders,plot]", "scikit-learn")
    session.run("python", "docs/examples/digits.py", *session.posargs)


@nox.session
def tests(session):
    """Run the suite, with the examples in the docs. Further arguments go to pytest."""
    install(session, "--editable", ".[fast,folders,plot]", *TESTING, "lightning")
    session.run("pytest", *ON_TWO_CORES, *session.posargs, env=NO_SPINNING)


@nox.session
def recipes(session):
    """Run the scripts of docs/recipes.md in Lightning, transformers and Accelerate."""
    install(
        session, "--editable", ".[fast,plot]", *TESTING, "lightning", "transformers", "accelerate"
    )
    session.run("pytest", "tests/manual/test_recipes.py")


@nox.session
def peers(session):
    """Compare the surface metrics with surface-distance, MONAI and MedPy, and a protocol too."""
    install(session, "--editable", ".[fast,folders,plot]", *TESTING, *SURFACE_PEERS, "pyquaternion")
    install(session, "--no-deps", "medpy", "cityscapesscripts")  # Scoring needs few of theirs.
    session.run("python", "-c", "import surface_distance, monai.metrics, medpy.metric.binary")
    session.run(
        "python", "-c", "import cityscapesscripts.evaluation.evalPixelLevelSemanticLabeling"
    )
    session.run("pytest", "tests/peers", "tests/readers/test_folder_protocols.py")


@nox.session
def docs(session):
    """Build the manual and the reference into build/docs. A broken link fails."""
    install(session, "--editable", ".", "sphinx", "myst-parser", "furo")
    session.run("sphinx-build", "-q", "--fail-on-warning", "--fresh-env", "docs", "build/docs")


@nox.session
def lint(session):
    """Run ruff on all code, and check the package's layers."""
    install(session, "ruff", "import-linter")
    session.run("lint-imports", "--no-cache")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def types(session):
    """Run mypy on the package."""
    install(session, "--editable", ".[fast,plot]", "mypy", "types-tqdm")
    session.run("mypy")


@nox.session
def triton(session):
    """Compile the Triton kernel for a GPU and run it in the interpreter, and on a GPU if any."""
    install(session, "--editable", ".[fast,plot,triton]", *TESTING)
    session.run("pytest", "tests/kernels/test_triton.py", "tests/kernels/test_cuda.py")
    session.run("pytest", "tests/kernels/test_triton.py", env={"TRITON_INTERPRET": "1"})


@nox.session(reuse_venv=False)
@nox.parametrize("source", ["wheel", "git"])
def installed(session, source):
    """Install the wheel or the last commit, and use it outside the checkout, with each extra."""
    with tempfile.TemporaryDirectory() as folder:
        url, choices = f"git+{ROOT.as_uri()}", ["", "fast,folders,plot"]
        if source == "wheel":
            install(session, "build")
            session.run("python", "-m", "build", "--outdir", folder, silent=True)
            url, choices = (
                next(Path(folder).glob("*.whl")).as_uri(),
                ["", "fast", "plot", "folders"],
            )
        for extras in choices:
            session.run("pip", "uninstall", "--yes", "numba", "matplotlib", silent=True)
            install(session, f"deepml[{extras}] @ {url}")
            with session.chdir(folder):
                session.run("python", "-I", str(ROOT / "tests/support/installed.py"), extras)


@nox.session(python="3.10")
def oldest(session):
    """Run the suite on the lowest versions that pyproject.toml admits."""
    floors = re.findall(r'"([\w-]+)>=([\d.]+)', (ROOT / "pyproject.toml").read_text())
    pins = [f"{name}=={version}" for name, version in floors if name not in ("hatchling", "triton")]
    session.install("--quiet", "--editable", ".", *pins, *TESTING, "lightning")
    session.run("pytest", *ON_TWO_CORES, *session.posargs, env=NO_SPINNING)


@nox.session
def benchmarks(session):
    """Print the tables of docs/performance.md. Try `-- --help`."""
    install(session, "--editable", ".[fast,folders,plot]", "scikit-learn", "lightning")
    install(session, *SURFACE_PEERS, "pyquaternion")
    install(session, "--no-deps", "cityscapesscripts")
    install(session, "torcheval", "pytorch-ignite", *["triton"] * ("cuda" in session.posargs))
    session.run("python", "-m", "benchmarks", *session.posargs)
