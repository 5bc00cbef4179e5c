-- KEYS: index.  ARGV: how many keys at most
sweep(tonumber(ARGV[1]))
