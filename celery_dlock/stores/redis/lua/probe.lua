-- KEYS: index
return closed_for
