"""What load balancing needs from a layer of experts."""


class ExpertLayer:
    pass
