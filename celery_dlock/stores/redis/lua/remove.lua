-- Ends a hold or removes a queue entry.
-- KEYS: index, hash, claims to write...  ARGV: field, (lifetime, value)...
local removed = redis.call('HDEL', KEYS[2], ARGV[1])
if closed_for > 0 then forbid_restore(KEYS[2], ARGV[1]) end
-- Raise the last token, so that restore.lua does not take this hold for one that was lost.
if removed == 1 and closed_for == 0 then redis.call('SET', token_key, digits(last_token() + 1)) end
write_claims(3, 2)
if removed == 1 then settle(KEYS[2]) end
-- Now and then, for the sake of programs that end before their lease manager sweeps.
if micros % 7 == 0 then return overdue(32) end
