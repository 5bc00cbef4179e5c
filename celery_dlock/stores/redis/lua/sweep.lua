-- KEYS: index.  ARGV: how many keys at most
return sweep(tonumber(ARGV[1]))
