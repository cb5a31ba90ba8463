"""`RedisCache` against a real Redis, through a proxy that can hold back traffic."""

import asyncio
from contextlib import asynccontextmanager, closing, suppress

import pytest

from askwhy import InvalidInput
from askwhy_server.attribution.cache import MAX_MEMORY_BYTES, MemoryCache
from askwhy_server.attribution.observer import AttributionObserver
from askwhy_server.attribution.redis_cache import RedisCache


def create_cache(url):
    return RedisCache(url, 60, AttributionObserver())


@asynccontextmanager
async def run_proxy(port, wait_before_reply):
    """Yield the URL of a proxy that awaits `wait_before_reply()` before forwarding each reply."""

    async def forward(reader, writer, is_reply):
        with closing(writer), suppress(OSError):
            while data := await reader.read(2**16):
                if is_reply:
                    await wait_before_reply()
                writer.write(data)

    async def handle_connection(reader, writer):
        redis_reader, redis_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(
            forward(reader, redis_writer, False), forward(redis_reader, writer, True)
        )

    async with await asyncio.start_server(handle_connection, "127.0.0.1") as proxy:
        yield f"redis://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"


def test_cache_hits_when_only_the_handshake_exceeds_the_wait_time(processes):
    port = processes.start_redis().port

    async def run_commands():
        async with run_proxy(port, lambda: asyncio.sleep(0.11)) as url:
            cache = create_cache(f"{url}/1?client_name=test")
            assert await cache.get("key") is None  # The handshake takes at least two replies.
            async with asyncio.timeout(60):
                while await cache.get("key") != b"value":
                    await cache.put("key", b"value")
                    await asyncio.sleep(0.01)
            await cache.close()

    asyncio.run(run_commands())


def test_no_command_is_sent_while_one_is_late(processes):
    port, can_reply = processes.start_redis().port, asyncio.Event()

    async def run_commands():
        async with run_proxy(port, can_reply.wait) as url:
            can_reply.set()
            cache = create_cache(f"{url}?socket_timeout=0.5")
            await cache.connect()
            await cache.put("key", b"first")
            can_reply.clear()
            assert await cache.get("key") is None
            await cache.put("key", b"second")
            can_reply.set()
            async with asyncio.timeout(60):
                while not (value := await cache.get("key")):  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
            assert value == b"first"
            await cache.close()

    asyncio.run(run_commands())


@pytest.mark.parametrize(
    ("url", "expected_message"),
    [
        ("http://:hush@127.0.0.1", "redis://"),
        ("redis://:hush/x@127.0.0.1", "percent-encode"),
        ("redis://:hush@127.0.0.1?socket_timout=1", "unsupported option 'socket_timout'"),
        ("redis://:hush@127.0.0.1?decode_responses=true", "unsupported option 'decode_responses'"),
        ("redis://:hush@127.0.0.1?socket_timeout=soon", "value for the option 'socket_timeout'"),
        ("redis://:hush@127.0.0.1?socket_timeout=0", "value for the option 'socket_timeout'"),
        ("redis://:hush@127.0.0.1?protocol=7", "protocol must be"),
        ("redis://:hush@127.0.0.1?ssl_cert_reqs=none", "ssl_cert_reqs"),
        ("rediss://:hush@127.0.0.1?ssl_cert_reqs=maybe", "maybe"),
        ("rediss://:hush@127.0.0.1?ssl_ca_certs=/nonexistent.pem", "No such file"),
    ],
)
def test_invalid_url_is_rejected_without_connecting_or_quoting_its_password(url, expected_message):
    with pytest.raises(InvalidInput, match=expected_message) as error:
        create_cache(url)
    assert "hush" not in str(error.value)


def test_database_that_redis_lacks_is_rejected_at_startup(processes):
    with pytest.raises(InvalidInput, match="out of range"):
        asyncio.run(create_cache(f"{processes.start_redis().url}/99").connect())


def test_memory_cache_skips_a_value_over_its_capacity():
    cache = MemoryCache(60)
    asyncio.run(cache.put("key", bytes(MAX_MEMORY_BYTES + 1)))
    assert asyncio.run(cache.get("key")) is None
