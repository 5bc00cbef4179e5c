-- Gives a hold the token that a majority of servers agreed on, which later ones must exceed.
-- KEYS: index, hash.  ARGV: owner, token
raise_last_token(ARGV[2])
local hold = 'h' .. ARGV[1]
local deadline, rest = string.match(redis.call('HGET', KEYS[2], hold) or '', '^(%d+ )%d+( .*)')
if deadline then redis.call('HSET', KEYS[2], hold, deadline .. ARGV[2] .. rest) end
