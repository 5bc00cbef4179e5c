-- Gives a hold the token that a majority of servers agreed on, which later ones must exceed.
-- KEYS: index, hash, last token.  ARGV: owner, token
if tonumber(redis.call('GET', KEYS[3]) or 0) < tonumber(ARGV[2]) then
  redis.call('SET', KEYS[3], ARGV[2])
end
local hold = 'h' .. ARGV[1]
local deadline, rest = string.match(redis.call('HGET', KEYS[2], hold) or '', '^(%d+ )%d+( .*)')
if deadline then redis.call('HSET', KEYS[2], hold, deadline .. ARGV[2] .. rest) end
