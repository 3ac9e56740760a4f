"""The groups' Ray actors: placement, startup and health checks."""
