"""TensorFlow's GrpcServer."""

from cluster.native.library import api


def start_server(server_def: bytes) -> None:
    """Serve on background threads until the process ends: TensorFlow cannot stop a started server."""
    api.TF_ServerStart(api.TF_NewServer(server_def, len(server_def)))
