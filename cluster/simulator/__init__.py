"""Request traces, and their replay in simulated time through the real router, scheduler and autoscaler."""
