-- Puts back holds that the store has lost, while it is closed.
-- KEYS: index, hashes...
-- ARGV: (owner, "<token> <since> <label>", last token at its last renewal, limit, lifetime)...
-- A token or a limit of 0 is not known to this client.

-- Under a limit of 1, the hold with the lower token had ended, and the store lost its release.
local function outlives_others(hash, hold, token)
  local earlier = {}
  for field, value in pairs(load(hash).fields) do
    if string.sub(field, 1, 1) == 'h' and field ~= hold then
      if tonumber(string.match(value, '^%d+ (%d+)')) > tonumber(token) then return false end
      earlier[#earlier + 1] = field
    end
  end
  for _, field in ipairs(earlier) do
    forbid_restore(hash, field)
    redis.call('HDEL', hash, field)
  end
  return true
end

local function restore(hash, owner, record, last_seen, limit, lifetime)
  local hold, token = 'h' .. owner, string.match(record, '^%d+')
  local old = tonumber(string.match(redis.call('HGET', hash, hold) or '0', '^%d+'))
  if old > now then
    -- Another process has put it back, perhaps without knowing its token.
    if token == '0' then return 1 end
  elseif closed_for == 0
    -- Any grant since the loss, as by a worker of an older release, may have been of this key.
    or tonumber(mark.found) > tonumber(last_seen) or last_token() ~= mark.raised
    or not forbid_restore(hash, hold)
    or (limit == '1' and not outlives_others(hash, hold, token))
  then
    return 0
  end
  if token == '0' then record = '0 ' .. digits(now) .. ' {}' end
  local deadline = digits(math.max(old, now + math.max(lifetime, closed_for)))
  redis.call('ZREM', index, hash)
  redis.call('ZADD', index, deadline, hash)
  redis.call('HSET', hash, hold, deadline .. ' ' .. record)
  raise_last_token(token)
  return 1
end

local restored = {}
for i = 1, #KEYS - 1 do
  restored[i] = restore(KEYS[i + 1], unpack(ARGV, 5 * i - 4, 5 * i))
end
return restored
