"""Warnings for flags that are given outside their declared scope."""

import logging
from collections.abc import Collection, Mapping

from sdcli.options.groups import Request
from sdcli.options.scopes import Capability, FlagScope
from sdcli.options.table import FIELDS, FLAGS, MUTUALLY_EXCLUSIVE, SCOPES, get_flag_value

log = logging.getLogger(__name__)

DISABLING_VALUES = ("none", "disabled")  # of --preview and --cache-mode


class JobFlagUsage:
    """Warns once about each flag of the command line that no job uses, and each flag that its own line does not."""

    def __init__(self, shared_request: Request, capabilities: Collection[Capability]) -> None:
        self.capabilities = capabilities
        self.unused_fields = set(shared_request.given_fields - shared_request.replayed_fields)
        self.shared_reasons: dict[str, str] = {}
        self.reported_fields: set[str] = set()

    def add_job(self, request: Request, own_fields: Collection[str], line_number: int) -> None:
        reasons = find_inactive_flags(request, self.capabilities)
        for field in tuple(self.unused_fields):
            if field in own_fields or MUTUALLY_EXCLUSIVE.get(field) in own_fields:
                self.shared_reasons.setdefault(field, "every job sets its own")
            elif field in reasons:
                self.shared_reasons[field] = reasons[field]
            else:
                self.unused_fields.remove(field)
        for field in (reasons.keys() & own_fields) - self.reported_fields:
            self.reported_fields.add(field)
            log_inactive_flags({field: reasons[field]}, prefix=f"line {line_number}: ")

    def log_warnings(self) -> None:
        log_inactive_flags(
            {field: self.shared_reasons[field] for field in self.shared_reasons.keys() & self.unused_fields}
        )


def warn_about_inactive_flags(request: Request, capabilities: Collection[Capability] = ()) -> None:
    """Call this after the checks that reject a flag, so that a flag gets an error or a warning but not both."""
    log_inactive_flags(find_inactive_flags(request, capabilities))


def log_inactive_flags(reasons: Mapping[str, str], prefix: str = "") -> None:
    for field in FLAGS:
        if field in reasons:
            log.warning("%s%s has no effect: %s", prefix, FLAGS[field].name, reasons[field])


def find_inactive_flags(request: Request, capabilities: Collection[Capability]) -> dict[str, str]:
    """Return, by field, why each flag that the user gave has no effect on a model with `capabilities`."""
    reasons = {
        field: _explain_inactivity(SCOPES[field], request, capabilities)
        for field in request.given_fields - request.replayed_fields
    }
    return {field: reason for field, reason in reasons.items() if reason}


def _explain_inactivity(scope: FlagScope, request: Request, capabilities: Collection[Capability]) -> str | None:
    if request.run.mode not in scope.modes:
        return f"it is for -M {' or '.join(scope.modes)}, and this is -M {request.run.mode}"
    if scope.capability and scope.capability not in capabilities:
        return f"it needs {scope.capability.value}"
    if scope.required_flags and not any(_is_enabled(request, FIELDS[name]) for name in scope.required_flags):
        return f"it needs {' or '.join(scope.required_flags)}"
    overriding_flags = (name for name in scope.overriding_flags if _is_enabled(request, FIELDS[name]))
    return next((f"{name} overrides it" for name in overriding_flags), None)


def _is_enabled(request: Request, field: str) -> bool:
    return field in request.given_fields and get_flag_value(request, field) not in DISABLING_VALUES
