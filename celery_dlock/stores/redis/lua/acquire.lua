-- KEYS: index, hash, claims with a condition..., claims to write...
-- ARGV: field of the hold, limit, lease, label, rank, number of conditions,
--   (lifetime, value)..., and, if any tolerates a value, that of each condition ('' for none)...
-- Returns the token, or a snapshot of the key, or how long the store stays closed.
local hash, hold, rank = KEYS[2], ARGV[1], ARGV[5]
local last_condition = 2 + ARGV[6]

local function conditions_pass()
  local first_value = 7 + 2 * (#KEYS - last_condition)
  for i = 3, last_condition do
    local value, tolerated = redis.call('GET', KEYS[i]), ARGV[first_value + i - 3] or ''
    if value and (tolerated == '' or value ~= tolerated) then return false end
  end
  return true
end

local token
if redis.call('EXISTS', unpack(KEYS, 2, last_condition)) > 0 then
  local state, limit = load(hash), tonumber(ARGV[2])
  local admitted = state.holds + state.entries < limit
  if rank ~= '' then
    admitted = state.holds < limit and (not state.first or 'p' .. rank <= state.first)
  end
  if state.fields[hold] then
    -- The reply to this very request was lost.
    token = string.match(state.fields[hold], '^%d+ (%d+)')
  elseif not (admitted and conditions_pass()) then
    if state.expired then announce(state) end
    return snapshot(hash, 3, last_condition)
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
write_claims(last_condition + 1, 7)
if rank ~= '' and redis.call('HDEL', hash, 'p' .. rank) == 1 then settle(hash) end
return token
