"""`kimectl bench PLAN --serving`."""

import json
from pathlib import Path


def report_serving(plan_path: Path, json_path: Path | None, device: str = "cuda") -> None:
    from kimectl.base.files import write_file
    from kimectl.base.records import to_data
    from kimectl.base.sizes import format_dims
    from kimectl.bench.serving import measure_serving
    from kimectl.cli.console import format_bytes, print_table

    serving = measure_serving(plan_path, device)
    title = (
        f"{serving.plan} on {serving.gpu}: {serving.launches} launches at {format_dims(serving.dims)}, "
        f"{format_bytes(serving.weight_bytes)} of weights; a call's cost is the host's time"
    )
    rows = [
        (cost.name, f"{cost.us:,.1f}", cost.baseline)
        + (
            (f"{cost.baseline_us:,.1f}", f"{cost.us / cost.baseline_us:.2f}")
            if cost.baseline_us
            else ("", "")
        )
        for cost in serving.costs
    ]
    print_table(title, ("cost", ">µs", "baseline", ">its µs", ">times the baseline"), rows)
    if json_path:
        write_file(json_path, json.dumps(to_data(serving), indent=1) + "\n")
