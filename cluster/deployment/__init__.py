"""What to serve and how: one schema for the deployment file, `--set` and the flags."""

from crossfeed.cluster.deployment.layout import GroupLayout
from crossfeed.cluster.deployment.loading import load_deployment, parse_deployment
from crossfeed.cluster.deployment.schema import Deployment

__all__ = ["Deployment", "GroupLayout", "load_deployment", "parse_deployment"]
