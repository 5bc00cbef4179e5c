-- KEYS: index, hashes...  ARGV: lease, owners...
local deadline = digits(now + ARGV[1])
local held = {}
for i = 2, #KEYS do
  local hold = 'h' .. ARGV[i]
  local old, rest = string.match(redis.call('HGET', KEYS[i], hold) or '0 ', '^(%d+)( .*)')
  held[i - 1] = 0
  if tonumber(old) > now then
    -- A full server lets a script go on writing only if it began with a removal.
    redis.call('ZREM', index, KEYS[i])
    redis.call('ZADD', index, deadline, KEYS[i])
    redis.call('HSET', KEYS[i], hold, deadline .. rest)
    held[i - 1] = 1
  end
end
return held
