-- KEYS: index, hash, barriers..., claims to write...
-- ARGV: field of the hold, limit, lease, label, rank, number of barriers, (lifetime, value)...
-- Returns the token, or what stands in the way, or how long the store stays closed.
local hash, hold, rank = KEYS[2], ARGV[1], ARGV[5]
local last_barrier = 2 + ARGV[6]

local token
if redis.call('EXISTS', unpack(KEYS, 2, last_barrier)) > 0 then
  local state, limit = load(hash), tonumber(ARGV[2])
  local admitted = state.holds + state.places < limit
  if rank ~= '' then
    admitted = state.holds < limit and (not state.first or 'p' .. rank <= state.first)
  end
  if state.fields[hold] then
    -- The reply to this very bid was lost.
    token = string.match(state.fields[hold], '^%d+ (%d+)')
  elseif not admitted
    or (last_barrier > 2 and redis.call('EXISTS', unpack(KEYS, 3, last_barrier)) > 0)
  then
    if state.lapsed then announce(state) end
    return view(hash, 3, last_barrier)
  end
end
if not token then
  if closed_for > 0 then return closed_for end
  -- The clock carries tokens over a restart, and the counter over a clock that steps back.
  token = digits(math.max(micros, last_token() + 1))
  redis.call('SET', token_key, token)
end

local deadline = digits(now + ARGV[3])
redis.call('HSET', hash, hold, deadline .. ' ' .. token .. ' ' .. digits(now) .. ' ' .. ARGV[4])
redis.call('ZADD', index, deadline, hash)
write_claims(last_barrier + 1, 7)
if rank ~= '' and redis.call('HDEL', hash, 'p' .. rank) == 1 then settle(hash) end
return token
