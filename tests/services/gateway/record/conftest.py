from tests.services.gateway.tenants.conftest import engine, settings

__all__ = ["engine", "settings"]
