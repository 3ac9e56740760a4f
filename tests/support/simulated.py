"""Made-up hardware and traffic for the simulator, with round numbers so that results can be worked out."""

import random

from crossfeed.cluster.autoscaler.profile import LayoutProfile, Profile
from crossfeed.cluster.deployment import load_deployment
from crossfeed.cluster.simulator.hardware import Measured
from crossfeed.cluster.simulator.simulation import Simulation
from crossfeed.cluster.traces.trace import Trace, TraceRequest

# A replica computes 1,000 prompt tokens a second, and decodes 16 requests in 52 ms.
COSTS = {"per_step": 0.02, "per_prompt_token": 0.001, "per_decode": 0.002}
SIZE = {"max_running": 16, "max_step_tokens": 1024, "max_context": 8192, "page_size": 64, "pages": 1000}


def profile(ranks=(1,), **costs):
    layouts = [LayoutProfile(ranks=n, steps_together=True, step_seconds=COSTS | costs, **SIZE) for n in ranks]
    return Profile(
        model="m", start_seconds=60, kv_bytes_per_token=1e3, link_bytes_per_second=1e9, layouts=layouts
    )


def deployment(prefill="1x1", decode="1x1", **settings):
    """`settings` are deployment keys, with `__` for the dot."""
    assignments = [f"{key.replace('__', '.')}={value}" for key, value in settings.items()]
    return load_deployment(None, assignments, model="m", prefill=prefill, decode=decode)


def traffic(*spells):
    """Random arrivals. Each spell is (seconds, requests a second, prompt tokens, output tokens)."""
    draws, requests, start = random.Random(0), [], 0.0
    for seconds, rate, prompt_tokens, output_tokens in spells:
        time = start
        while rate and (time := time + draws.expovariate(rate)) < start + seconds:
            requests.append(TraceRequest(time, prompt_tokens, output_tokens))
        start += seconds
    return Trace(requests)


def simulate(deployment, trace, measured=None):
    return Simulation(deployment, trace, Measured(measured or profile((1, 2)), "test")).run()
