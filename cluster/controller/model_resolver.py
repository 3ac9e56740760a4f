"""Resolves deployments into releases, and releases into engine specs whose weights are on disk."""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import ray

from crossfeed.cluster.controller.folder_revisions import FolderRevisions, Manifest, manifest_key
from crossfeed.cluster.controller.state.release import Release
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.devices import choose_devices
from crossfeed.cluster.planning.engine_spec import DraftFacts, EngineSpec, ModelFacts, digest
from crossfeed.cluster.planning.engines import resolve_spec
from crossfeed.cluster.ray_utils import in_thread
from crossfeed.cluster.tokenizer.generation_config import generation_defaults
from crossfeed.cluster.tokenizer.tokenizer import Tokenizer
from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_json
from crossfeed.core.protocol.roles import Role

T = TypeVar("T")

_CONFIGS = ("config.json", "generation_config.json")
_PROVENANCE = ("_name_or_path", "_from_model_config", "transformers_version")  # keys that saving rewrites


class ModelResolver:
    def __init__(self, can_grow: bool, fetches: bool) -> None:
        """Without `fetches`, each node downloads the weights itself."""
        self.can_grow, self._fetches = can_grow, fetches
        self.revisions = FolderRevisions()
        self._specs: dict[tuple[str, ...], EngineSpec] = {}
        # Groups that start together share one download.
        self._locks: dict[tuple[str, ...], asyncio.Lock] = defaultdict(asyncio.Lock)

    async def resolve(
        self, deployment: Deployment, fetched: EngineSpec | None = None, current: Release | None = None
    ) -> Release:
        """Pins a deployment as a release, without fetching weights. Raises SetupError for a bad config or tokenizer."""

        def resolve() -> Release:
            facts = (fetched or resolve_spec(deployment)).facts
            if not fetched:
                Tokenizer(facts.folder)
            generation_defaults(facts.folder)
            gpus = int(ray.cluster_resources().get("GPU", 0))
            # GPU nodes that have been scaled away must not turn `auto` to the CPU.
            keeps_cuda = deployment.device == "auto" and current and current.kind == "cuda"
            asked = deployment.model_copy(update={"device": "cuda"}) if keeps_cuda else deployment
            devices = choose_devices(asked, gpus, self.can_grow)
            return make_release(deployment, facts, *devices, self.revisions, current)

        release = await _read_files(resolve)
        if fetched:
            self._specs[_key(release)] = fetched
        return release

    def has(self, release: Release) -> bool:
        return _key(release) in self._specs

    async def engine_spec(self, release: Release, check_files: bool = True) -> EngineSpec:
        async with self._locks[_key(release)]:
            if (spec := self._specs.get(_key(release))) is None:
                spec = self._specs[_key(release)] = await _read_files(lambda: self._fetch(release))
        if check_files:
            await _read_files(lambda: self.check_files_unchanged(release))
        return spec

    async def check_tensors(self, release: Release) -> None:
        """Checks a native release's shards against its config, without a download. Raises SetupError."""

        def check() -> None:
            from crossfeed.cluster.planning import native_spec  # imports torch

            spec = native_spec.resolve_spec(release.pinned)
            if release.facts.commit:
                spec.verify_headers()
            else:
                spec.checkpoint.verify()

        await _read_files(check)

    def retain(self, releases: Collection[Release]) -> None:
        """Forgets the specs and files of all others. Reinforcement learning makes a release at every step."""
        self.revisions.retain([each for release in releases for each in _folders(release)])
        for key in self._specs.keys() - set(map(_key, releases)):
            del self._specs[key]
            self._locks.pop(key, None)

    def check_files_unchanged(self, release: Release) -> None:
        """Raises SetupError if a model folder no longer has the release's bytes. Blocks."""
        for folder, revision in _folders(release):
            if self.revisions.revision(folder, revision) != revision:
                if not folder.is_dir():
                    raise SetupError(f"the folder {folder} is gone")
                raise SetupError(f"the files in {folder} have changed; `crossfeed apply` rolls over to them")

    async def hash_next_file(self, release: Release) -> bool:
        """Returns False if none of its folders' files can be hashed now."""
        folders = _folders(release)
        with suppress(OSError):  # the next start reports it
            return bool(folders) and await in_thread(
                lambda: any(self.revisions.hash_next(*each) for each in folders)
            )
        return False

    def files_of(self, releases: Iterable[Release]) -> dict[str, Manifest]:
        """The manifests that the next controller needs."""
        keys = {manifest_key(*each) for release in releases for each in _folders(release)}
        return {key: self.revisions.manifests[key] for key in keys if key in self.revisions.manifests}

    def _fetch(self, release: Release) -> EngineSpec:
        spec = resolve_spec(release.pinned)
        if self._fetches:
            spec.fetch()
        return spec


def make_release(
    deployment: Deployment,
    facts: ModelFacts,
    kind: str,
    devices_per_rank: float,
    revisions: FolderRevisions | None = None,
    current: Release | None = None,
) -> Release:
    """A folder keeps the revision that it has in `current`, if its bytes are the same."""
    folders, known = revisions or FolderRevisions(), dict(_folders(current)) if current else {}

    def revision(weights: ModelFacts | DraftFacts) -> str:
        return weights.commit or folders.revision(weights.folder, known.get(weights.folder))

    return Release(
        deployment=deployment,
        facts=facts,
        revision=revision(facts),
        kind=kind,
        devices_per_rank=devices_per_rank,
        draft_revision=revision(facts.draft) if facts.draft else None,
        small_files=_digest_small_files(facts.folder, "")
        | (_digest_small_files(facts.draft.folder, "the draft model's ") if facts.draft else {}),
    )


async def _read_files(read: Callable[[], T]) -> T:
    """Runs `read` on a thread. A checkpoint's files may vanish or become unreadable at any time."""
    try:
        return await in_thread(read)
    except OSError as error:
        raise SetupError(f"cannot read the checkpoint: {error}") from None


def _digest_small_files(folder: Path, owner: str) -> dict[str, str]:
    from crossfeed.models.checkpoint.hub import read_small_files  # imports torch

    digests: dict[str, str] = {}
    for name, content in read_small_files(folder).items():
        if name in _CONFIGS:
            keys = read_json(folder / name).items()
            digests |= {
                f"{key} in {owner}{name}": digest(value) for key, value in keys if key not in _PROVENANCE
            }
        else:
            digests[f"{owner}{name}"] = hashlib.sha256(content).hexdigest()[:16]
    return digests


def _folders(release: Release) -> list[tuple[Path, str]]:
    """Its checkpoints that are not from the hub, each with its revision."""
    checkpoints = (release.facts, release.revision), (release.facts.draft, release.draft_revision)
    return [
        (facts.folder, revision) for facts, revision in checkpoints if facts and revision and not facts.commit
    ]


def _key(release: Release) -> tuple[str, ...]:
    """Colocation replaces no group, but sets decode's token budget, on which a group's ranks must agree."""
    return *(release.builds[role] for role in Role), str(release.deployment.is_colocated)
