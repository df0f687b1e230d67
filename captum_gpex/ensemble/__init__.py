"""`recommended`: its members, and the replicas among them."""
