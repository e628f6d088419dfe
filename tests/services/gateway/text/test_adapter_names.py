"""What becomes of a name of --lora-modules that could not be loaded."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from sluice.services.gateway.admin.adapters import AdapterRoutes
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.text.adapter_names import AdapterNames
from sluice.shared.protocol.control import Control
from sluice.shared.settings import Settings


def test_it_is_not_listed_and_its_requests_get_a_status_that_no_batch_or_client_retries():
    names = AdapterNames(Settings(model="m", enable_lora=True, lora_modules="sql=/gone"))
    routes = Mock(control=AsyncMock(return_value=Control()))
    routes._load = AsyncMock(side_effect=[ApiError("Busy.", status=409), ApiError("It has no B.")])

    async def start_and_ask():
        assert await names.sources() == {"sql": "/gone"}
        waiting = asyncio.create_task(names.find("sql"))
        await AdapterRoutes._preload(routes, names)
        assert await names.sources() == {}
        await waiting

    with pytest.raises(ApiError, match="It has no B") as refusal:
        asyncio.run(start_and_ask())
    assert (refusal.value.status, refusal.value.code) == (404, "bad_adapter")
