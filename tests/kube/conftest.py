from tests.features.conftest import node_api, node_server

__all__ = ["node_api", "node_server"]
