"""Tallying on the Redis server, so that two databases that agree find it out without sending their ids."""

from typing import Any

from veritune.storage.stores.base import Tally

# Partitions for each run of the script, during which the server answers nobody else.
_PAGE = 5000
# Lua's numbers are doubles, so an id is summed as four parts of 32 bits.
_SCRIPT = """
local names = redis.call('ZRANGEBYLEX', KEYS[1], ARGV[1], ARGV[2], 'LIMIT', 0, ARGV[3])
local groups, last = {}, {}
for _, name in ipairs(names) do
  local group = name:match(ARGV[5]) or name
  if group ~= last[1] then last = {group, 0, 0, 0, 0, 0}; groups[#groups + 1] = last end
  for _, id in ipairs(redis.call('HKEYS', ARGV[4] .. name)) do
    last[2] = last[2] + 1
    for i = 1, 4 do last[2 + i] = last[2 + i] + (tonumber(id:sub(8 * i - 7, 8 * i), 16) or 0) end
  end
end
return {#names, names[#names] or '', groups}
"""


def tally_on_server(
    client: Any, partitions: str, records: str, span: tuple[bytes, bytes], depth: int
) -> dict[str, Tally]:
    (start, end), pattern = span, "^" + "/".join(["[^/]*"] * depth)
    found: dict[str, Tally] = {}
    while True:
        count, last, groups = client.eval_ro(_SCRIPT, 1, partitions, start, end, _PAGE, records, pattern)
        for name, rows, *parts in (group for group in groups if group[1]):
            before = found.get(name := name.decode(errors="replace"), Tally())
            total = sum(part << shift for part, shift in zip(parts, (96, 64, 32, 0), strict=True))
            found[name] = Tally(before.rows + rows, before.total + total)
        if count < _PAGE:
            return found
        start = b"(" + last
