import logging
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from sqlalchemy import exc

from engine_service.store.database import Database
from engine_service.store.fair_pool import FairPool


def test_a_newcomer_does_not_overtake_a_thread_that_waits_for_a_connection(postgres):
    served = []
    with closing(Database(postgres.new_database())) as database, ThreadPoolExecutor(1) as threads, ExitStack() as held:

        def use_connection(name):
            with database.engine.connect():
                served.append(name)

        connections = [held.enter_context(database.engine.connect()) for _ in range(database.engine.pool.size())]
        waiting = threads.submit(use_connection, "first")
        time.sleep(0.5)  # for it to join the queue
        connections[0].close()
        use_connection("newcomer")
        waiting.result()
    assert served == ["first", "newcomer"]


def test_every_waiter_gives_up_while_no_connection_comes_back_and_the_pool_recovers():
    pool = FairPool(lambda: sqlite3.connect(":memory:"), pool_size=1, max_overflow=0, timeout=0.1)
    with closing(pool.connect()), ThreadPoolExecutor(5) as threads:
        for waiting in [threads.submit(pool.connect) for _ in range(5)]:
            with pytest.raises(exc.TimeoutError):
                waiting.result()
    with closing(pool.connect()) as connection:
        assert connection.execute("SELECT 1").fetchone() == (1,)
    pool.dispose()


def test_routine_messages_of_the_pool_stay_out_of_the_service_log(caplog):
    with caplog.at_level(logging.INFO):
        FairPool(lambda: sqlite3.connect(":memory:")).dispose()
    assert caplog.messages == []
