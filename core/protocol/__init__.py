"""The messages between routers, replicas and the controller."""
