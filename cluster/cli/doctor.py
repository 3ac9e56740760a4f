"""`crossfeed doctor`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast, get_args

from typer import BadParameter, Option

from crossfeed.cluster.cli import options
from crossfeed.core.errors import SetupError
from crossfeed.core.model_options import AllToAllBackend

if TYPE_CHECKING:
    from crossfeed.cluster.doctor.findings import Finding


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
    report: Annotated[
        Path | None,
        Option(metavar="FILE", help="Also write versions, topology and findings, for a bug report."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Check the GPUs, RDMA, /dev/shm and NIXL, and check and time the all-to-all. Needs no model."""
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
    findings: list[Finding] = []
    ranks_found: list[dict[str, object]] = []
    out, asked = sys.stdout, (device, cast(AllToAllBackend, all_to_all), fp8_dispatch, ranks, timeout)
    _write_report(report, ranks_found, findings)  # so that a bad path fails before the checks
    try:
        # Ray relays whatever the ranks' libraries print, which must not mix with the findings.
        with redirect_stdout(sys.stderr), joined_ray(ray_address) if ray_address else embedded_ray():
            from crossfeed.cluster.doctor.run_checks import DoctorOptions, examine

            for finding in examine(DoctorOptions(*asked), ranks_found):
                findings.append(finding)
                if not as_json:
                    line = f"{finding.verdict:<8}{finding.check:<16}{finding.where}: {finding.detail}"
                    print(line, file=out, flush=True)
    except BaseException as error:
        _write_report(report, ranks_found, findings, f"{type(error).__name__}: {error}")
        raise
    _write_report(report, ranks_found, findings)
    if as_json:
        print(json.dumps({"findings": [finding._asdict() for finding in findings]}, indent=2))
    if failed := dict.fromkeys(finding.check for finding in findings if finding.verdict == "failed"):
        raise SetupError(f"failed: {', '.join(failed)}")


def _write_report(
    file: Path | None, ranks: list[dict[str, object]], findings: "list[Finding]", error: str | None = None
) -> None:
    if file is None:
        return
    from importlib import metadata  # slow to import

    report = {
        "crossfeed": metadata.version("crossfeed"),
        "error": error,
        "findings": [finding._asdict() for finding in findings],
        "ranks": ranks,
    }
    try:
        file.write_text(json.dumps(report, indent=2) + "\n")
    except OSError as cause:
        raise SetupError(f"cannot write {file}: {cause.strerror}") from None
