"""From a command's flags to the rows in its files, and to a model that takes them."""

from argparse import Namespace
from collections import Counter
from functools import partial
from itertools import islice
from typing import Any

from jaxmodels.cli.loading import Loader, ModelLoader, has_magma_flags
from jaxmodels.data.row_formats import KEYS, form_of
from jaxmodels.data.rows import Rows
from jaxmodels.errors import JaxModelsError, unknown


def given_rows(args: Namespace, paths: list[str]) -> Rows:
    columns = {}
    for key, _, column in (rename.partition("=") for rename in args.column):
        if key not in KEYS or not column:
            raise JaxModelsError(f"--column takes KEY=NAME. {unknown('The key', key, KEYS)}.")
        columns[key] = column
    return Rows(paths, format=args.format, columns=columns, dropped=args.drop_column)


def usual_form(rows: Rows) -> str | None:
    """Of the first rows, which decides how the model is loaded. All are checked afterwards."""
    forms = Counter(form_of(row, tokenized=False) for _, row in islice(rows, 1000))
    return forms.most_common(1)[0][0]


def loader_and_tokenizer(args: Namespace, form: str | None) -> tuple[Loader, Any]:
    if form != "caption" and has_magma_flags(args):
        raise JaxModelsError("MAGMA's flags need data with an image and a caption in each row.")
    loader = ModelLoader(args)
    return partial(loader.load_with, args.model), loader.tokenizer
