"""The I/O around `policy`: gRPC streams to the replicas and to the controller, and the clock."""
