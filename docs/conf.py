"""For `nox -s docs`."""

project = "deepml"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = project
html_show_copyright = False

default_role = "code"
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_default_options = {
    "members": True,
    "imported-members": True,
    "inherited-members": "Metric, Module, tuple, DistributedSampler, Sampler",
}


def _shown_once(app, what, name, member, skip, options):
    """The methods that all metrics inherit are listed under one of them."""
    home = getattr(getattr(member, "fget", member), "__module__", None) or ""
    is_shared = what != "module" and home.startswith("deepml._engine")
    return (is_shared and app.env.temp_data.get("autodoc:class") != "ConfusionMetric") or None


def setup(app):
    app.connect("autodoc-skip-member", _shown_once)
