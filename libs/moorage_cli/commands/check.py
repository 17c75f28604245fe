"""`check`."""

from typing import Annotated

import typer

from moorage_cli.options import Json, Texts
from moorage_cli.terminal import EXIT_BAD_INPUT, harmless


def check(
    files: Annotated[
        Texts, typer.Argument(metavar="[FILE]...", help="Default: .dstack.yml. - reads stdin.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Judge configuration files, with no server."""
    from moorage import config
    from moorage_cli import json_output

    reports = [(path, config.check(path)) for path in files or [str(config.find_default("."))]]
    if as_json:
        json_output.write({"files": [json_output.checked_file(*checked) for checked in reports]})
    else:
        for path, report in reports:
            for kind, problems in (("error", report.errors), ("warning", report.warnings)):
                for problem in problems:
                    place = path if problem.line is None else f"{path}:{problem.line}"
                    parts = filter(None, (place, kind, problem.field, problem.message))
                    print(harmless(": ".join(parts)))
            if not report.errors:
                print(harmless(f"{path}: ok"))
    if any(report.errors for _, report in reports):
        raise typer.Exit(EXIT_BAD_INPUT)
