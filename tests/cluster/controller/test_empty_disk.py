"""With weights on the nodes, the controller's own disk lasts only as long as its pod."""

import shutil

from crossfeed.cluster.controller.model_resolver import make_release
from crossfeed.cluster.controller.server import _fetch_missing_files
from crossfeed.cluster.controller.state.desired_state import DesiredState
from crossfeed.cluster.controller.store import PersistedState
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.engines import resolve_spec
from tests.cluster.test_download import hub, published  # noqa: F401
from tests.support.hub import MODEL


def test_a_new_controller_fetches_the_tokenizer_that_routers_will_ask_for(hub, tmp_path):  # noqa: F811
    deployment = Deployment(model=MODEL)
    release = make_release(deployment, resolve_spec(deployment).facts, "cpu", 1)
    shutil.rmtree(tmp_path / "hub")
    _fetch_missing_files(PersistedState(desired=DesiredState.first(release), started_with=""))
    assert (release.facts.folder / "tokenizer.json").read_bytes() == hub.files["tokenizer.json"]
    assert not list(release.facts.folder.glob("*.safetensors"))
