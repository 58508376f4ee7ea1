"""Finds the configs that have joined an autotuner's list since an entry was tuned.

An entry's origin has a digest of each config that its search could choose from. The first release stored no
such list, so for its entries the trials tell.
"""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

from veritune.storage.database import Database
from veritune.storage.records import Entry
from veritune.storage.values import canonical, digest, key_of
from veritune.tuner.autotune.kernel import AutotunedCall, config_digest, stored_config
from veritune.tuner.declare.buckets import override_rule
from veritune.tuner.scope.fingerprint import Fingerprint


def added_configs(
    call: AutotunedCall, entry: Entry, database: Database, options: Mapping[str, Any]
) -> list[str]:
    """The keys of those that this call could run. `options` are the arguments of `vt.tuning`."""
    # A pruner may make up other configs for each call. Those were not added.
    listed = {key_of(stored_config(config)) for config in call.tuner.configs}
    candidates = [key for key in call.timed if key in listed]
    if (offered := entry.origin.configs) is not None:
        return [key for key in candidates if config_digest(key) not in offered]
    tried = _tried(entry, database)
    # A bundle has no trials, and renewing one of its entries tries only the winner and the first config.
    is_unknown = not tried or (entry.search is None and len(tried) <= 2)
    if is_unknown or not (untried := [key for key in candidates if key not in tried]):
        return []
    # A search that stopped early left some untried. Its id may show that they were in the list already.
    earlier = list(call.timed)[: _length_searched(call, entry, tried, options)]
    return [key for key in untried if key not in earlier]


def _tried(entry: Entry, database: Database) -> set[str]:
    """A renewed entry's search ran in an earlier scope, so the trials there count too."""
    scopes = {index.scope.id: index.scope for index in database.indexes(entry.kernel)}.values()
    here = entry.scope.hardware, entry.scope.arguments
    alike = (scope for scope in scopes if (scope.hardware, scope.arguments) == here)
    return {key_of(trial.config) for scope in alike for trial in database.trials(scope, entry.shape)}


def _length_searched(
    call: AutotunedCall, entry: Entry, tried: Collection[str], options: Mapping[str, Any]
) -> int:
    """How many of today's first configs were the search's space, by its id in the first release. Else 0."""
    declaration, configs = call.kernel.declaration, list(map(stored_config, call.timed.values()))
    bucket = declaration.buckets.of(entry.shape, override_rule(call.bucket_rule))
    grids = [{name: [value] for name, value in config.items()} for config in configs]
    where = Fingerprint(declaration.where).digest
    for length, trials in itertools.product(range(len(grids), len(tried), -1), (None, len(tried))):
        budget = [trials, False, entry.cache, options.get("timeout")]
        search = [grids[:length], where, configs[0], budget, options.get("seed", 0)]
        if entry.search == digest(canonical([entry.shape, bucket, entry.judge, search])):
            return length
    return 0
