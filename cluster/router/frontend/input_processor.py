"""What a router loads of a checkpoint: everything but the weights."""

import asyncio
from pathlib import Path
from typing import Any, NamedTuple

from crossfeed.cluster.router.frontend.backend import Backend, ServedModel
from crossfeed.cluster.router.frontend.grammar_checker import GrammarChecker
from crossfeed.cluster.tokenizer.tokenizer import Tokenizer
from crossfeed.core.errors import RequestError, SetupError
from crossfeed.core.files import read_json
from crossfeed.core.protocol.sampling import SamplingParams

_DEFAULTS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


class InputProcessor(NamedTuple):
    tokenizer: Tokenizer
    defaults: dict[str, Any]  # named as in SamplingParams
    grammars: GrammarChecker


class InputProcessors:
    """One for each model that is served. There are several during a rollout."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._loaded: dict[tuple[str, Path], InputProcessor] = {}
        self._loading = asyncio.Lock()

    async def of(self, model: ServedModel) -> InputProcessor:
        """Raises SetupError."""
        key = (model.id, model.folder)
        if key not in self._loaded:
            async with self._loading:
                if key not in self._loaded:
                    await self._drop_retired()
                    defaults = generation_defaults(model.folder)
                    tokenizer = await asyncio.to_thread(Tokenizer, model.folder)
                    self._loaded[key] = InputProcessor(tokenizer, defaults, GrammarChecker(model))
        return self._loaded[key]

    async def close(self) -> None:
        for side in list(self._loaded.values()):
            await side.grammars.close()

    async def _drop_retired(self) -> None:
        """The newest stays, since a model is loaded before it is offered."""
        served = {(model.id, model.folder) for model in self._backend.models}
        for key in set(list(self._loaded)[:-1]) - served:
            await self._loaded.pop(key).grammars.close()


def generation_defaults(folder: Path) -> dict[str, Any]:
    """Raises SetupError."""
    path = folder / "generation_config.json"
    config = read_json(path, optional=True)
    defaults = {ours: config[theirs] for theirs, ours in _DEFAULTS.items() if config.get(theirs) is not None}
    if config.get("do_sample") is False:
        defaults["temperature"] = 0
    for name, value in defaults.items():
        if type(value) not in ((int,) if name in ("top_k", "max_tokens") else (int, float)):
            raise SetupError(f"{path}: {value!r} is not a valid {name}")
    try:
        SamplingParams(**{"max_tokens": 1, **defaults})
    except RequestError as error:
        raise SetupError(f"{path}: {error}") from None
    return defaults
