"""Development tasks. They install the versions in constraints.txt."""

import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests", "recipes", "peers", "docs", "triton", "wheel"]
nox.options.reuse_venv = "yes"

ROOT = Path(__file__).parent
TESTING = "pytest", "hypothesis", "scikit-learn"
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
    session.run("pytest", *session.posargs)


@nox.session
def recipes(session):
    """Run the scripts of docs/recipes.md in Lightning, transformers and Accelerate."""
    install(session, "--editable", ".[plot]", *TESTING, "lightning", "transformers", "accelerate")
    session.run("pytest", "tests/recipes/test_recipes.py")


@nox.session
def peers(session):
    """Compare the surface metrics with surface-distance, MONAI and MedPy, and a protocol too."""
    install(session, "--editable", ".[fast,folders,plot]", *TESTING, *SURFACE_PEERS, "pyquaternion")
    install(session, "--no-deps", "medpy", "cityscapesscripts")  # Scoring needs few of theirs.
    session.run("python", "-c", "import surface_distance, monai.metrics, medpy.metric.binary")
    session.run(
        "python", "-c", "import cityscapesscripts.evaluation.evalPixelLevelSemanticLabeling"
    )
    session.run("pytest", "tests/test_surface_peers.py", "tests/test_folder_protocols.py")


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
    install(session, "--editable", ".[plot,triton]", *TESTING)
    session.run("pytest", "tests/test_triton.py", "tests/test_cuda.py")
    session.run("pytest", "tests/test_triton.py", env={"TRITON_INTERPRET": "1"})


@nox.session(reuse_venv=False)
def wheel(session):
    """Install the wheel, and train outside the checkout: without the extras, then with them."""
    install(session, "build")
    with tempfile.TemporaryDirectory() as folder:
        session.run("python", "-m", "build", "--outdir", folder, silent=True)
        (built,) = Path(folder).glob("*.whl")
        for extras in ("", "[fast,folders,plot]"):
            install(session, f"{built}{extras}")
            with session.chdir(folder):
                session.run("python", "-I", str(ROOT / "tests/installed.py"), extras)


@nox.session
def benchmarks(session):
    """Print the tables of docs/performance.md. Try `-- --help`."""
    install(session, "--editable", ".[fast,folders,plot]", "scikit-learn", "lightning")
    install(session, *SURFACE_PEERS, "pyquaternion")
    install(session, "--no-deps", "cityscapesscripts")
    install(session, "torcheval", "pytorch-ignite", *["triton"] * ("cuda" in session.posargs))
    session.run("python", "-m", "benchmarks", *session.posargs)
