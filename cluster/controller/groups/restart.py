"""Starts a group's engines again in the processes that it has."""

import pickle

from crossfeed.cluster.controller.groups.link_probe import check_pairing
from crossfeed.cluster.controller.groups.startup import GroupStartup
from crossfeed.cluster.ray_utils import in_thread


class GroupRestart(GroupStartup):
    """New engines have empty caches and new addresses, so no router or peer can mistake them for the old ones."""

    async def update_weights(self) -> None:
        """Loads the weights of the record's release in place. Raises GroupFailure or SetupError."""
        group, record = self.group, self.group.record
        async with self._timed():
            settings = await in_thread(
                lambda: self.spec.worker_settings(record.built_for, record.release.kind)
            )
            # No engine may stop while another can still wake it for a collective.
            seconds = self.deployment.failures.step_timeout
            for call in (("quiesce", seconds), ("stop_engine",)):
                await self._watched(group.collective_rpc(*call, threads="probes"), lambda: record.detail)
            updates = group.collective_rpc("update_weights", pickle.dumps(settings))
            await self._watched(updates, lambda: record.detail)
            await self.check_files()  # a trainer may have written the next ones meanwhile
            await self._listen()
            check_pairing(group, self.others)
