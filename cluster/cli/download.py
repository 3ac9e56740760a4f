"""`crossfeed download`."""

from typing import Annotated

from typer import Option

from crossfeed.cluster.cli import options
from crossfeed.cluster.logs import log_progress


def download(
    model: options.Model = None,
    file: options.File = None,
    assignments: options.Assignments = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit.", show_default="main")] = None,
    engine: Annotated[str | None, Option(help="native or vllm.", show_default="native")] = None,
) -> None:
    """Fetch and verify a checkpoint ahead of time, and print its folder."""
    from crossfeed.cluster.deployment import load_deployment

    deployment = load_deployment(file, assignments or (), model=model, revision=revision, engine=engine)

    from crossfeed.cluster.planning import vllm_spec
    from crossfeed.cluster.planning.native_spec import complete_checkpoint, complete_draft, find_draft
    from crossfeed.models.checkpoint import Checkpoint, fetch_config

    log_progress()
    location, folder = fetch_config(deployment.model, deployment.revision, recheck=True)
    if deployment.engine == "vllm":
        vllm_spec.resolve_spec(deployment).fetch(recheck=True)
    else:
        draft, draft_folder = find_draft(deployment, recheck=True)
        if draft:
            complete_draft(draft, deployment, recheck=True)
        checkpoint = Checkpoint(folder, speculation=deployment.speculation.settings, draft=draft_folder)
        complete_checkpoint(checkpoint, location, deployment.revision, recheck=True)
    print(folder)
