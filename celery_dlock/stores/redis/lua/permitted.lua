-- Tells which commands the ACL would refuse us, and which the server lacks. Redis 6 cannot tell.
-- KEYS: index, and other names that an acquire uses with it.  ARGV: commands with arguments, as JSON
local refused, missing = {}, {}
for _, text in ipairs(redis.acl_check_cmd and ARGV or {}) do
  local command = cjson.decode(text)
  local exists, allowed = pcall(redis.acl_check_cmd, unpack(command))
  if not exists then
    missing[#missing + 1] = command[1]
  elseif not allowed then
    refused[#refused + 1] = command[1]
  end
end
-- A write that changes nothing, and fails on a replica or a server that is too old.
if #refused == 0 then redis.call('ZREM', index, '') end
return {refused, missing}
