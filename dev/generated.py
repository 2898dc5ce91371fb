"""The files that are generated from the flag table: `python -m dev.generated` rewrites them."""

import textwrap
from pathlib import Path

from sdcli.cli.completions import generate_script
from sdcli.options.flag import list_group_flags
from sdcli.options.groups import NoOpOptions
from sdcli.options.table import GROUPS
from sdcli.options.unsupported import UNSUPPORTED_FLAGS

ROOT = Path(__file__).parent.parent
MARKER = "<!-- The rest is made by `python -m dev.generated`. -->\n"


def format_flag_tables() -> str:
    def format_names(names: list[str]) -> str:
        return " ".join(f"`{name}`" for name in names)

    supported_rows = [
        f"| {group.__doc__} | {format_names([flag.name for _, flag, _ in list_group_flags(group)])} |"
        for group in GROUPS.values()
        if group is not NoOpOptions
    ]
    inert_rows = [f"| `{flag.name}` | {flag.help} |" for _, flag, _ in list_group_flags(NoOpOptions)]
    unsupported_names = textwrap.fill(format_names(sorted(UNSUPPORTED_FLAGS)), 120, break_on_hyphens=False)
    sections = [
        "### Working\n\n| Group | Flags |\n|---|---|\n" + "\n".join(supported_rows),
        "### Accepted, with nothing to do\n\n| Flag | Why |\n|---|---|\n" + "\n".join(inert_rows),
        f"### Refused by name\n\n{unsupported_names}",
    ]
    return "\n" + "\n\n".join(sections) + "\n"


def generate_files() -> dict[Path, str]:
    """Return the expected text of each generated file."""
    page_path = ROOT / "docs/compatibility.md"
    filenames = {"bash": "sdcli.bash", "zsh": "_sdcli", "fish": "sdcli.fish"}
    scripts = {ROOT / "completions" / filename: generate_script(shell) for shell, filename in filenames.items()}
    return scripts | {page_path: page_path.read_text("utf-8").partition(MARKER)[0] + MARKER + format_flag_tables()}


if __name__ == "__main__":
    for path, text in generate_files().items():
        path.write_text(text, "utf-8")
