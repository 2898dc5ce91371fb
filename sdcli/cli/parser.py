"""The Typer command, built from the option groups."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from sdcli.errors import InvalidRequestError
from sdcli.options.flag import Flag, list_group_flags
from sdcli.options.table import FIELDS, FLAGS, GROUPS, RawArguments, add_implied_scheduler, merge_arguments
from sdcli.options.unsupported import UNSUPPORTED_FLAGS, describe_unsupported_flag

MAX_HELP_WIDTH, MAX_FLAG_COLUMN_WIDTH = 120, 34  # in characters

SUMMARY = """Render images with Stable Diffusion, FLUX, Qwen-Image and more, using sd-cli's flags.

\b
  sdcli -m demo -p "a red circle on a blue background" -o circle.png
  sdcli -m model.safetensors -p "a cat" -o cat.png
  sdcli -M metadata --image cat.png
  sdcli -M inspect -m model.safetensors"""


class LightweightCommand(TyperCommand):
    """A command without Typer's Rich panels and pydantic validation, whose imports take longer than `--help`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args == ["--help"]:
            return super().parse_args(ctx, args)
        values, positionals, parsed_options = self.make_parser(ctx).parse_args(args)
        if positionals and "image" in values:  # from a shell glob such as `--image *.png`
            values["image"] += positionals
        elif positionals:
            ctx.fail(_explain_unexpected_argument(positionals[0], values))
        ctx.params = dict(merge_arguments(*({option.name: values[option.name]} for option in parsed_options)))
        return []

    def invoke(self, ctx: Any) -> Any:
        return ctx.params

    def get_help(self, ctx: Any) -> str:
        is_terminal = sys.stdout is not None and sys.stdout.isatty()
        return _render_rich_help(ctx.get_usage()) if is_terminal else super().get_help(ctx)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for group in GROUPS.values():
            with formatter.section(group.__doc__):
                formatter.write_dl([_format_help_row(flag, default) for _, flag, default in list_group_flags(group)])


def _render_rich_help(usage: str) -> str:
    """Return the help with the width and the ANSI styles that stdout supports. Piped help does not import Rich."""
    from rich.console import Console
    from rich.padding import Padding
    from rich.table import Column, Table
    from rich.text import Text

    console = Console(markup=False, highlight=False, emoji=False)
    console.width = min(console.width, MAX_HELP_WIDTH)
    flag_column_width = min(MAX_FLAG_COLUMN_WIDTH, console.width // 2)
    with console.capture() as capture:
        console.print(usage, style="bold", end="\n\n")
        console.print(SUMMARY.replace("\b\n", ""), soft_wrap=True)  # \b is Click's marker for unwrapped text
        for group in GROUPS.values():
            columns = Column(width=flag_column_width, overflow="fold"), Column(overflow="fold")
            table = Table.grid(*columns, padding=(0, 2))
            for _, flag, default in list_group_flags(group):
                synopsis, description = _format_help_row(flag, default)
                styled_synopsis = Text(synopsis, style="yellow")
                styled_synopsis.stylize("cyan", 0, len(synopsis) - len(_format_metavar(flag)))
                table.add_row(styled_synopsis, description)
            console.print(f"\n{group.__doc__}:", style="bold")
            console.print(Padding.indent(table, 2))
    return capture.get().rstrip("\n")


def _explain_unexpected_argument(argument: str, raw_arguments: RawArguments) -> str:
    """Return the error message for `argument`, which belongs to no flag.

    A flag whose value is missing consumes the next flag as its value, which leaves that flag's value unclaimed.
    """
    for field, values in raw_arguments.items():
        if isinstance(values, list) and (consumed_flags := FIELDS.keys() & values):
            flag = FLAGS[field]
            return f"{flag.name} needs a value ({_format_metavar(flag)}), but {min(consumed_flags)} follows it"
    return f"'{argument}' is not a flag, nor a flag's value; text with spaces needs quotes"


def _format_metavar(flag: Flag) -> str:
    return flag.metavar or "|".join(flag.choices)


def _format_help_row(flag: Flag, default: Any) -> tuple[str, str]:
    """Return the synopsis and the description of `flag`."""
    synopsis = f"{', '.join(reversed(flag.names.split()))} {_format_metavar(flag)}".strip()
    should_show_default = default and isinstance(default, str | int | float | Path)
    return synopsis, f"{flag.help} Default: {default}." if should_show_default else flag.help


def iter_flag_names(arguments: Sequence[str]) -> Iterator[str]:
    """Yield the flag names in `arguments` in order, skipping the values of flags that take one."""
    remaining = iter(arguments)
    for argument in remaining:
        yield argument.partition("=")[0] if argument.startswith("--") else argument
        if argument in FIELDS and FLAGS[FIELDS[argument]].takes_value:
            next(remaining, None)


def parse_arguments(arguments: Sequence[str]) -> RawArguments | None:
    """Return the raw flag values in `arguments`, or None after printing the help for -h or --help."""
    flag_names = list(iter_flag_names(arguments))
    if "-h" in flag_names or "--help" in flag_names:
        arguments = ["--help"]
    elif unsupported_names := [name for name in flag_names if name in UNSUPPORTED_FLAGS]:
        raise InvalidRequestError(describe_unsupported_flag(unsupported_names[0]))
    elif names_with_values := [name for name in flag_names if name[:2] in FIELDS and name not in FIELDS]:
        raise InvalidRequestError(
            f"'{names_with_values[0]}' is not a flag; put a space after {names_with_values[0][:2]}"
        )
    elif flag_names.count("--jobs") > 1:
        raise InvalidRequestError("--jobs is given more than once, and only one file would run; concatenate them")
    try:
        values = _build_command().main(list(arguments), prog_name="sdcli", standalone_mode=False)
    except typer.TyperException as error:
        raise InvalidRequestError(f"{error.format_message().rstrip('.')}; see sdcli --help") from error
    return add_implied_scheduler(values) if isinstance(values, dict) else None


def _build_command() -> Any:
    def collect_values(**values: Any) -> None:
        """A stub whose generated signature declares the flags to Typer."""

    collect_values.__annotations__ = {field: list[str] if flag.takes_value else bool for field, flag in FLAGS.items()}
    collect_values.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(
                field,
                inspect.Parameter.KEYWORD_ONLY,
                default=typer.Option(None if flag.takes_value else False, *flag.names.split()),
                annotation=collect_values.__annotations__[field],
            )
            for field, flag in FLAGS.items()
        ]
    )
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    settings = {"help_option_names": ["-h", "--help"], "max_content_width": MAX_HELP_WIDTH}
    app.command(cls=LightweightCommand, help=SUMMARY, context_settings=settings)(collect_values)
    return typer.main.get_command(app)
