"""What the frontend needs from each deployment behind it: tokens in, tokens out."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from crossfeed.cluster.router.policy.replica_registry import ServedModel
from crossfeed.cluster.router.policy.request import ChildRequest, TokenDelta
from crossfeed.proto.admin_pb2 import GetStatusResponse


class Backend(Protocol):
    @property
    def models(self) -> Sequence[ServedModel]:
        """The served models, newest first. Empty until the cluster has started, and several during a rollout."""

    @property
    def ready(self) -> bool:
        """As in `status`, but cheap."""

    def choose_model(self, name: str = "", model_id: str = "") -> ServedModel:
        """Picks the model for a call, or raises RequestError. A resumed stream gives the id that it began on."""

    def open(self, requests: Sequence[ChildRequest]) -> AbstractContextManager[AsyncIterator[TokenDelta]]:
        """Starts a call's requests, and gives their deltas until each has finished or been aborted.

        Entering and iterating raise the RequestError of any request. Leaving aborts the requests that remain.
        """

    def abort(self, request: ChildRequest) -> None:
        """Ends a request between two deltas. No more of its deltas follow."""

    def status(self) -> GetStatusResponse: ...
