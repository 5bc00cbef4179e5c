-- Goes before every script. A key is one hash, with a field for each hold and each queue entry:
--   h<owner>  "<deadline> <token> <since> <label>"
--   p<rank>   "<deadline> <limit> <channel> <label>"
-- Deadlines are milliseconds on this server's clock. They are no TTL, because the volatile-*
-- policies evict what has one. KEYS[1] is a sorted set of these hashes, by when to sweep them.
local index = KEYS[1]
local clock = redis.call('TIME')
local micros = clock[1] * 1000000 + clock[2]
local now = math.floor(micros / 1000)

-- tostring would round a number of this size.
local function digits(number)
  return string.format('%.0f', number)
end

-- Drops what has expired, and sums up the rest.
local function load(hash)
  local state = {holds = 0, entries = 0, fields = {}}
  local flat = redis.call('HGETALL', hash)
  for i = 1, #flat, 2 do
    local field, value = flat[i], flat[i + 1]
    local deadline = tonumber(string.match(value, '^%d+'))
    if deadline <= now then
      redis.call('HDEL', hash, field)
      state.expired = true
    else
      state.fields[field] = value
      state.soonest = math.min(state.soonest or deadline, deadline)
      if string.sub(field, 1, 1) == 'h' then
        state.holds = state.holds + 1
      else
        state.entries = state.entries + 1
        if not state.first or field < state.first then state.first = field end
      end
    end
  end
  return state
end

-- Tells the first waiter, and nobody else, if its turn has come.
local function announce(state)
  if not state.first then return end
  local limit, channel = string.match(state.fields[state.first], '^%d+ (%d+) (%S+)')
  if state.holds < tonumber(limit) then
    redis.call('PUBLISH', channel, string.sub(state.first, 2))
  end
end

-- After a field has gone: wakes the next waiter, or forgets a key that nobody uses.
local function settle(hash)
  local state = load(hash)
  if state.soonest then announce(state) else redis.call('ZREM', index, hash) end
  return state
end

-- The names of hashes to sweep. A script may touch only the keys that it was given.
local function overdue(most)
  return redis.call('ZRANGEBYSCORE', index, '-inf', now, 'LIMIT', 0, most)
end

-- Writes the claims from KEYS[key] on, whose lifetimes and values are paired from ARGV[arg] on.
-- A lifetime of 0 removes the claim, if its present value ends with the given one.
local function write_claims(key, arg)
  for i = key, #KEYS do
    local value = ARGV[arg + 1]
    if ARGV[arg] ~= '0' then
      redis.call('SET', KEYS[i], value, 'PX', ARGV[arg])
    elseif value == '' or string.sub(redis.call('GET', KEYS[i]) or '', -#value) == value then
      redis.call('DEL', KEYS[i])
    end
    arg = arg + 2
  end
end

-- The time, a key's fields, and the value and lifetime of each claim in KEYS[first..last].
local function snapshot(hash, first, last)
  local claims = {}
  for i = first, last do
    local value = redis.call('GET', KEYS[i])
    claims[#claims + 1] = value
    claims[#claims + 1] = value and redis.call('PTTL', KEYS[i])
  end
  return {now, redis.call('HGETALL', hash), claims}
end
