"""What routers, replicas and the controller say to each other."""
