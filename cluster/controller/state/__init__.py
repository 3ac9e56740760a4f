"""The controller's decisions: desired state, reconciliation and failure history. Pure."""
