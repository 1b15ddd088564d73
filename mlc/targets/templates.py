"""Renders the skeletons of emitted files."""

from functools import cache
from typing import Any


@cache
def _environment(package: str) -> Any:
    import jinja2  # Only emission needs it, and `mlc-opt` should start quickly.

    return jinja2.Environment(
        loader=jinja2.PackageLoader(package, "skeletons"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render(package: str, name: str, /, **values: Any) -> str:
    """Fills in the file `name` from the `skeletons` folder of `package`."""
    return _environment(package).get_template(name).render(values)
