"""End-to-end benchmarks against other programs, on the same synthetic full-size weights."""

import sys

# Importing OpenVINO sends usage reports unless this module is missing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
