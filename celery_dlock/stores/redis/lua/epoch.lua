-- Goes between the prelude and every script. If the store has lost its data, this closes it to
-- new grants for a moment, in which living holders put their holds back.
-- It takes the last of ARGV and, unless that is empty, the last two of KEYS:
--   "<awaits replicas> <epoch> <how long the client has known the store, or -1> <pause> <channel>"
--   the last token
--   the mark, "<epochs> <since> <pause> <last token as found> <last token as raised since>"
-- The mark is our record of the server's recent epochs. If it is missing or lacks the present
-- epoch, the server was flushed, restarted or promoted.
local awaits_replicas, epoch, known_for, pause, channel =
  string.match(table.remove(ARGV), '^(%d) (%S+) (%S+) (%d+) (%S+)')
local EPOCHS_KEPT = 16
local mark, mark_key, token_key
local closed_for = 0

local function last_token()
  return redis.call('GET', token_key) or '0'
end

local function save_mark()
  local words = {mark.epoch, mark.since, mark.pause, mark.found, mark.raised}
  redis.call('SET', mark_key, table.concat(words, ' '))
end

local function has_forgotten()
  if not mark.epoch then return known_for ~= '-1' end
  -- A connection can outlive its epoch, as behind a proxy, so each closes the store only once.
  if not string.find(mark.epoch, epoch, 1, true) then return true end
  -- A new process has marked the store as never used, though this client knew it before that.
  return mark.pause == '0' and now - mark.since < tonumber(known_for)
end

if epoch then
  mark, mark_key = {}, table.remove(KEYS)
  token_key = table.remove(KEYS)
  mark.epoch, mark.since, mark.pause, mark.found, mark.raised =
    string.match(redis.call('GET', mark_key) or '', '^(%S+) (%d+) (%d+) (%d+) (%d+)')
  local closes = has_forgotten()
  if closes or not mark.epoch then
    local found = last_token()
    local epochs = mark.epoch or epoch
    if not string.find(epochs, epoch, 1, true) then
      epochs = string.sub(epoch .. ',' .. epochs, 1, EPOCHS_KEPT * (#epoch + 1) - 1)
    end
    mark = {epoch = epochs, since = digits(now), pause = '0', found = found, raised = found}
    if closes then mark.pause = pause end
    -- A full server lets a script go on writing only if it began with a removal.
    redis.call('DEL', mark_key)
    save_mark()
    -- Waiters enqueue again.
    if closes then redis.call('PUBLISH', channel, '') end
  end
  -- A clock that steps back must not prolong the pause.
  if now >= tonumber(mark.since) then closed_for = math.max(mark.since + mark.pause - now, 0) end
end

-- Makes later tokens higher than this one, without making restore.lua think there was a grant.
local function raise_last_token(token)
  local last = last_token()
  if tonumber(last) >= tonumber(token) then return end
  redis.call('SET', token_key, token)
  if closed_for > 0 and last == mark.raised then
    mark.raised = token
    save_mark()
  end
end

-- Notes that a hold must not be put back (again) in this pause. False if that was known.
-- The note is a name in the index that no hash has, so that a sweep removes it.
local function forbid_restore(hash, hold)
  local note = hash .. ' ' .. hold .. ' ' .. mark.since
  redis.call('ZREM', index, index)
  return redis.call('ZADD', index, digits(now + closed_for), note) == 1
end
