"""The controller: it starts the groups on Ray, health-checks them, and publishes the cluster view to routers.

`server.py` serves its gRPC port, and `control_loop.py` reconciles. `cluster/launch/` has the entry points.
"""
