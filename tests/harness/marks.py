import pytest

on_both_stores = pytest.mark.parametrize("store_server", ["redis", "zookeeper"], indirect=True)
on_zookeeper = pytest.mark.parametrize("store_server", ["zookeeper"], indirect=True)
on_both_brokers = pytest.mark.parametrize("broker", ["redis", "rabbitmq"], indirect=True)
on_rabbitmq = pytest.mark.parametrize("broker", ["rabbitmq"], indirect=True)


def on_pools(*pools):
    return pytest.mark.parametrize("pool", pools)
