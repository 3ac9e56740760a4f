import os
from unittest.mock import patch

import pytest
from ray._private.accelerators import AMDGPUAcceleratorManager, NvidiaGPUAcceleratorManager

from crossfeed.cluster.ray_utils import ONE_VISIBLE_GPU


@pytest.mark.parametrize(
    ("api", "manager"), [("CUDA", NvidiaGPUAcceleratorManager), ("HIP", AMDGPUAcceleratorManager)]
)
def test_a_rank_sees_one_gpu_though_the_image_tells_ray_to_hide_none(api, manager):
    image = {f"RAY_EXPERIMENTAL_NOSET_{api}_VISIBLE_DEVICES": "1"}
    for environment, visible in ((image, None), (image | ONE_VISIBLE_GPU, "3")):
        with patch.dict(os.environ, environment, clear=True):
            manager.set_current_process_visible_accelerator_ids(["3"])
            assert os.environ.get(f"{api}_VISIBLE_DEVICES") == visible
