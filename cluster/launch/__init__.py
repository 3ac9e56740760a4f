"""Starts the processes: Ray, the controller and the router."""
