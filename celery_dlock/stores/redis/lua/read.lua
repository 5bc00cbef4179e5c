-- KEYS: index, hash, claims...
if awaits_replicas == '1' then
  -- A write that changes nothing: only a primary that has not been replaced gets it acknowledged.
  -- A full server lets a script go on writing only if it began with a removal.
  redis.call('ZREM', index, index)
  redis.call('ZADD', index, 0, index)
  redis.call('ZREM', index, index)
end
return snapshot(KEYS[2], 3, #KEYS)
