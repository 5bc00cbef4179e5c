-- KEYS: index, hash.  ARGV: owner, label
local hold = 'h' .. ARGV[1]
local value = redis.call('HGET', KEYS[2], hold)
if value then redis.call('HSET', KEYS[2], hold, string.match(value, '^%d+ %d+ %d+ ') .. ARGV[2]) end
