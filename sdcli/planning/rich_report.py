"""The plan table for terminals. Importing Rich takes 40 ms, so import this module only when stdout is a terminal."""

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from sdcli.planning import report
from sdcli.planning.planner import Plan

INDENT = (0, 0, 0, 2)  # top, right, bottom, left


def build_plan_renderable(plan: Plan) -> RenderableType:
    """Return the content of `report.iter_table_lines` as Rich tables. Print it with `crop=False`."""
    return Group(
        Text(report.format_title(plan), style="bold"),
        Padding(_build_component_table(plan), INDENT, expand=False),
        Padding(_build_memory_table(plan), INDENT, expand=False),
        Text(report.format_footer(plan), no_wrap=True, overflow="ignore"),  # one line, so that it can be copied
    )


def render_plan(plan: Plan) -> str:
    """Return the plan table as text with the width and the ANSI styles that stdout supports."""
    console = Console(markup=False, highlight=False)
    with console.capture() as capture:
        console.print(build_plan_renderable(plan), crop=False)
    return capture.get().rstrip("\n")


def _build_component_table(plan: Plan) -> Table:
    table = Table(
        Column("component", style="cyan", no_wrap=True),
        Column("compute", overflow="fold"),
        Column("params", no_wrap=True),
        Column("dtype", no_wrap=True),
        Column("weights", justify="right", no_wrap=True),
        Column("reason", overflow="fold"),
        box=None,
        pad_edge=False,
    )
    for name, placement in plan.components.items():
        table.add_row(
            name,
            report.format_compute_devices(placement),
            Text(report.format_params_device(placement), style="yellow" if placement.is_streamed else ""),
            placement.dtype,
            report.format_mib(placement.weight_bytes),
            report.explain_placement(plan, name),
        )
    return table


def _build_memory_table(plan: Plan) -> Table:
    table = Table.grid(Column(style="cyan", min_width=len("component")), padding=(0, 2))
    for pool, budget_bytes in plan.budgets.items():
        peak_bytes = plan.peaks.get(pool, 0)
        filled_count = report.count_filled_characters(peak_bytes, budget_bytes)
        color = "green" if peak_bytes <= plan.usable_bytes[pool] else "red"
        bar = Text.assemble("[", ("#" * filled_count, color), ("." * (report.BAR_WIDTH - filled_count), "dim"), "]")
        table.add_row(pool, bar, report.format_peak(peak_bytes, budget_bytes))
    return table
