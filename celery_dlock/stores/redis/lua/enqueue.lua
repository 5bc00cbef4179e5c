-- KEYS: index, hash.  ARGV: rank, limit, lease, channel, label
local hash, entry = KEYS[2], 'p' .. ARGV[1]
local deadline = digits(now + ARGV[3])
redis.call('HSET', hash, entry, deadline .. ' ' .. ARGV[2] .. ' ' .. ARGV[4] .. ' ' .. ARGV[5])
redis.call('ZADD', index, deadline, hash)

local state = load(hash)
if state.first == entry and state.holds < tonumber(ARGV[2]) then return 0 end
if state.expired then announce(state) end
return state.soonest - now
