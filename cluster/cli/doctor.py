"""`crossfeed doctor`."""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated, cast, get_args

from typer import BadParameter, Option

from crossfeed.cluster.cli import options
from crossfeed.core.errors import SetupError
from crossfeed.core.model_options import AllToAllBackend


def doctor(
    ray_address: Annotated[
        str | None, Option(metavar="ADDRESS", help="Check this Ray cluster instead of this machine.")
    ] = None,
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
    all_to_all: Annotated[str, Option(help="auto, torch, deepep or mori.")] = "auto",
    fp8_dispatch: Annotated[bool, Option("--fp8-dispatch", help="Quantize the EP dispatch to FP8.")] = False,
    ranks: Annotated[
        int | None,
        Option(min=2, help="Ranks to start.", show_default="one for each free GPU, or node of CPUs"),
    ] = None,
    timeout: Annotated[float, options.duration("How long each check may take.", "5m")] = 300.0,
    as_json: options.AsJson = False,
) -> None:
    """Check RDMA, memory locking, /dev/shm, NIXL and the all-to-all. Needs no model."""
    for flag, value, allowed in (
        ("--device", device, ("auto", "cpu", "cuda")),
        ("--all-to-all", all_to_all, get_args(AllToAllBackend)),
    ):
        if value not in allowed:
            raise BadParameter(f"must be one of {', '.join(allowed)}, not {value!r}", param_hint=flag)

    from crossfeed.cluster.launch.ray_runtime import embedded_ray, joined_ray
    from crossfeed.core.protocol.channels import require_token

    if ray_address:
        require_token()
    findings, report = [], sys.stdout
    # Ray relays whatever the ranks' libraries print, which must not mix with the report.
    with redirect_stdout(sys.stderr), joined_ray(ray_address) if ray_address else embedded_ray():
        from crossfeed.cluster.doctor.run_checks import DoctorOptions, examine

        for finding in examine(
            DoctorOptions(device, cast(AllToAllBackend, all_to_all), fp8_dispatch, ranks, timeout)
        ):
            findings.append(finding)
            if not as_json:
                line = f"{finding.verdict:<8}{finding.check:<16}{finding.where}: {finding.detail}"
                print(line, file=report, flush=True)
    if as_json:
        print(json.dumps({"findings": [finding._asdict() for finding in findings]}, indent=2))
    if failed := dict.fromkeys(finding.check for finding in findings if finding.verdict == "failed"):
        raise SetupError(f"failed: {', '.join(failed)}")
