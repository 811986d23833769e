"""Keeps Ray on loopback. Python imports this file at its start, when this folder is on PYTHONPATH.

Ray has no setting for either: it asks the clouds' metadata services where it runs even with usage statistics off, and it
takes its own address from the route to a public DNS server.
"""

from unittest.mock import patch

patch("ray._common.usage.usage_lib.get_cloud_from_metadata_requests", lambda: "unknown").start()
patch("ray._private.services.node_ip_address_from_perspective", lambda *_: "127.0.0.1").start()
