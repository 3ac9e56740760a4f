"""The command line, the router and the controller. Internal."""
