"""Jinja rendering and inline images, shared by the HTML pages."""

import io
from base64 import b64encode
from collections.abc import Callable, Iterable

import PIL.Image
from jinja2 import Environment, PackageLoader, StrictUndefined


def render_template(
    template_name: str, filters: Iterable[Callable[..., object]] = (), **context: object
) -> str:
    """Render `template_name` with autoescaping. Each of `filters` is registered by `__name__`."""
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        {function.__name__: function for function in filters}, format_thousands="{:,}".format
    )
    html = environment.get_template(template_name).render(context)
    # Replace the surrogates of non-UTF-8 paths, which cannot be encoded.
    return html.lstrip().encode(errors="replace").decode() + "\n"


def encode_jpeg_data_url(image: PIL.Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{b64encode(buffer.getvalue()).decode()}"
