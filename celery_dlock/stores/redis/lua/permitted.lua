-- Tells which commands the ACL would refuse us, and changes nothing. Redis 6 cannot tell.
-- KEYS: index.  ARGV: commands, each with its arguments, as JSON
local refused = {}
for _, text in ipairs(redis.acl_check_cmd and ARGV or {}) do
  local command = cjson.decode(text)
  if not redis.acl_check_cmd(unpack(command)) then refused[#refused + 1] = command[1] end
end
return refused
