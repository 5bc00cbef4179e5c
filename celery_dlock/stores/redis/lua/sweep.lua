-- Clears away what dead processes left on these keys, and returns the names of more such keys.
-- KEYS: index, hashes...  ARGV: how many names at most
for i = 2, #KEYS do
  local state = settle(KEYS[i])
  if state.soonest then redis.call('ZADD', index, state.soonest, KEYS[i]) end
end
return overdue(ARGV[1])
