-- KEYS: index, hash, last token, barriers..., claims to write...
-- ARGV: owner, limit, lease, label, rank, number of barriers, (lifetime, value)...
local hash, hold, limit, rank = KEYS[2], 'h' .. ARGV[1], tonumber(ARGV[2]), ARGV[5]
local last_barrier = 3 + ARGV[6]
local deadline = digits(now + ARGV[3])
local state = load(hash)

local token
if state.fields[hold] then
  -- The reply to this very bid was lost.
  token = string.match(state.fields[hold], '^%d+ (%d+)')
else
  local admitted = state.holds + state.places < limit
  if rank ~= '' then
    admitted = state.holds < limit and (not state.first or 'p' .. rank <= state.first)
  end
  if not admitted or (last_barrier > 3 and redis.call('EXISTS', unpack(KEYS, 4, last_barrier)) > 0)
  then
    if state.lapsed then announce(state) end
    return view(hash, 4, last_barrier)
  end
  -- The clock carries tokens over a restart, and the counter over a clock that steps back.
  token = digits(math.max(micros, (redis.call('GET', KEYS[3]) or 0) + 1))
  redis.call('SET', KEYS[3], token)
end

redis.call('HSET', hash, hold, deadline .. ' ' .. token .. ' ' .. digits(now) .. ' ' .. ARGV[4])
redis.call('ZADD', index, deadline, hash)
write_claims(last_barrier + 1, 7)
if rank ~= '' and redis.call('HDEL', hash, 'p' .. rank) == 1 then settle(hash) end
return token
