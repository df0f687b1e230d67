import os

# Proxies of the hub advise far longer ones, on which httpcore2 2.19 overflows.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"
