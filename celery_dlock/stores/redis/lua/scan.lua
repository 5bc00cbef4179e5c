-- KEYS: index, (hash, claims...)...  ARGV: the number of claims after each hash
local snapshots, at = {}, 2
for i, claims in ipairs(ARGV) do
  snapshots[i] = snapshot(KEYS[at], at + 1, at + claims)
  at = at + claims + 1
end
return snapshots
