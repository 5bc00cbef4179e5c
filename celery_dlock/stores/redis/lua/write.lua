-- KEYS: index, claims with a condition..., claims to write...
-- ARGV: number of conditions, the value that each demands ('' for none)..., (lifetime, value)...
local last_condition = 1 + ARGV[1]
for i = 2, last_condition do
  if (redis.call('GET', KEYS[i]) or '') ~= ARGV[i] then return 0 end
end
write_claims(last_condition + 1, last_condition + 1)
return 1
