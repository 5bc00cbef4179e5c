-- KEYS: index, hashes...  ARGV: lease, owners...
-- Returns how long the store stays closed, its last token, and the record of each hold, or ''.
local deadline = digits(now + ARGV[1])
local records = {}
for i = 2, #KEYS do
  local hold = 'h' .. ARGV[i]
  local old, record = string.match(redis.call('HGET', KEYS[i], hold) or '0 ', '^(%d+) (.*)')
  records[i - 1] = ''
  if tonumber(old) > now then
    -- A full server lets a script go on writing only if it began with a removal.
    redis.call('ZREM', index, KEYS[i])
    redis.call('ZADD', index, deadline, KEYS[i])
    redis.call('HSET', KEYS[i], hold, deadline .. ' ' .. record)
    records[i - 1] = record
  end
end
return {closed_for, last_token(), records}
