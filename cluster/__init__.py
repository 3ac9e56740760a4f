"""Everything above the ranks: the CLI, the router, the controller and the offline tools. Internal."""
