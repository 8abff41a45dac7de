"""Divides work among the hosts of a run. Every host must make the same calls in the same order.

Results are exchanged as JSON. A `UserError` on one host is raised on all, so that none blocks.
"""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from tqdm import tqdm

from awr_jax.errors import UserError, require
from awr_jax.object_store import is_client_error


def is_primary_host() -> bool:
    """Returns whether this is the host that writes logs and manifests."""
    return jax.process_index() == 0


def gather_from_hosts(value: Any) -> list[Any]:
    """Returns every host's `value`, in host order."""
    if jax.process_count() == 1:
        return [value]
    payload = json.dumps(value).encode()
    max_length = int(process_allgather(np.int32(len(payload))).max())
    # Padded to a power of two, because each length is compiled separately.
    padded = payload.ljust(max(256, 1 << max_length.bit_length()))
    return [json.loads(row.tobytes()) for row in process_allgather(np.frombuffer(padded, np.uint8))]


def run_on_all_hosts(function: Callable[[], Any]) -> list[Any]:
    """Calls `function` on every host, and returns the results in host order."""
    if jax.process_count() == 1:
        return [function()]
    outcome: tuple[Any, str | None]
    try:
        outcome = function(), None
    except Exception as error:
        if not isinstance(error, UserError | OSError) and not is_client_error(error):
            raise
        outcome = None, f"On host {jax.process_index()}: {error}"
    results, errors = zip(*gather_from_hosts(outcome), strict=True)
    if message := next(filter(None, errors), None):
        raise UserError(message)
    return list(results)


def run_on_primary_host(function: Callable[[], Any]) -> Any:
    """Calls `function` on the primary host, and returns its result on every host."""
    return run_on_all_hosts(function if is_primary_host() else lambda: None)[0]


def map_across_hosts[Item](
    function: Callable[[Item], Any], items: Sequence[Item], label: str, threads: int | None = None
) -> list[Any]:
    """Returns `function(item)` for all `items`, in order. Exactly one host computes each result.

    `label` names the progress bar, and `threads` is the size of each host's thread pool.
    """
    item_counts, host_count = gather_from_hosts(len(items)), jax.process_count()
    require(len(set(item_counts)) == 1, f"The hosts see different image counts: {item_counts}.")
    local_items = items[jax.process_index() :: host_count]

    def map_local_items() -> list[Any]:
        disable = None if is_primary_host() else True  # None disables it without a terminal.
        with ThreadPoolExecutor(threads) as pool:
            results = pool.map(function, local_items)
            return list(tqdm(results, label, len(local_items), leave=False, disable=disable))

    by_host = run_on_all_hosts(map_local_items)
    return [by_host[index % host_count][index // host_count] for index in range(len(items))]
