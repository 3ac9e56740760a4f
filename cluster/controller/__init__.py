"""The controller: it starts the groups on Ray, watches them, and tells the router who is there."""
