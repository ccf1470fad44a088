"""How checkpoints, tables and reports show themselves in a notebook."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import islice
from typing import Any

from embzarr.errors import printable

SHOWN_ROWS = 30

_TEMPLATE = """\
<div><b>{{ title }}</b>
{% for line in lines %}<div>{{ line }}</div>{% endfor %}
{% if rows %}
<table><thead><tr>{% for name in header %}<th>{{ name }}</th>{% endfor %}</tr></thead><tbody>
{% for row in rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}
</tbody></table>
{% endif %}
{% if more %}<div>Only the first {{ rows | length }} are shown.</div>{% endif %}
</div>"""


def as_html(
    title: str, lines: Iterable[str] = (), header: Sequence[str] = (), rows: Iterable[Sequence[object]] = ()
) -> str:
    """For a `_repr_html_`. Only the first lines and rows are taken, and all of it stays text."""
    shown = list(islice(rows, SHOWN_ROWS + 1))
    text = list(islice(lines, SHOWN_ROWS + 1))
    if len(text) > SHOWN_ROWS:
        text[-1] = "…"
    values = {"header": header, "rows": shown[:SHOWN_ROWS], "more": len(shown) > SHOWN_ROWS}
    return str(_template().render(title=title, lines=text, **values))


def visible(value: object) -> object:
    """Spell out the invisible characters in text from a checkpoint."""
    return printable(value) if type(value) is str else value


@cache
def _template() -> Any:
    import jinja2  # slow to import

    def cell(value: object) -> object:
        return "" if value is None else visible(value)

    return jinja2.Environment(autoescape=True, finalize=cell, trim_blocks=True).from_string(_TEMPLATE)
