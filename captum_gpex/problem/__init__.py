"""What is explained: the network, its training set and its objective."""
