-- Reads all keys of a batch at once, and keeps their new values until it is decided.
--
-- A cell is stored as five 7-byte words (the algorithm's four, and since), its
-- key's expiry in milliseconds in 6 bytes, and a check in 3.

local values = redis.call('MGET', unpack(KEYS))
local changed = {} -- for each key: its new expiry, or 0 if it keeps its own

-- Puts a key's four words, and its log if it has one, into a table that is used
-- again and again. Returns since and expiry. A value that fails the check is not
-- ours, and reads as a new key.
local function read(cell, key, logs)
  local value, a, b, c, d, since, expiry, check = values[key]
  if value and #value >= 44 then
    a, b, c, d, since, expiry, check = unpack_from('<I7I7I7I7I7I6I3', value)
  end
  if not check or check ~= (a + b + c + d + since + expiry + #value) % 16777216 then
    value, a, b, c, d, since, expiry = false, 0, 0, 0, 0, 0, 0
  end
  if logs then
    cell.log = log_open(key, value)
    if not cell.log then
      cell.log, a, b, c, d, since, expiry = log_open(key, false), 0, 0, 0, 0, 0, 0
    end
  end
  cell[1], cell[2], cell[3], cell[4] = a, b, c, d
  return since, expiry
end

-- Gives a key the value of a cell, which is as new at the instant expires.
local function write(cell, key, since, expiry, expires, window)
  if expires < expiry * 1000 then
    changed[key] = changed[key] or 0
  else
    -- Setting an expiry costs as much as the write itself. So a key that
    -- outgrows its own gets some slack, and later writes keep that.
    if expiry * 1000 > now + 1000 then
      expires = expires + math.min(3 * (expires - now), window / 8)
    end
    expiry = math.floor(max(now, math.min(expires, now + 3153600000000000)) / 1000) + 1 -- within the horizon
    changed[key] = expiry
  end
  local a, b, c, d, trailer = cell[1], cell[2], cell[3], cell[4], cell.log and log_trailer(cell.log)
  local size = trailer and 44 + #trailer or 44
  local value = pack('<I7I7I7I7I7I6I3', a, b, c, d, since, expiry, (a + b + c + d + since + expiry + size) % 16777216)
  values[key] = trailer and value .. trailer or value
end

-- Returns whether there was anything to write.
local function save()
  local call, keys, wrote, logged = redis.call, KEYS, false, false
  for key = 1, #keys do
    local expiry = changed[key]
    if expiry then
      wrote = true
      if #values[key] > 44 then
        logged = true
        log_save(key, values[key], expiry > 0)
      end
      if expiry > 0 then
        call('SET', keys[key], values[key], 'PXAT', string.format('%d', expiry)) -- Lua would pass a number on in exponent form
      else
        call('SET', keys[key], values[key], 'KEEPTTL')
      end
    end
  end
  if logged then
    log_trim()
  end
  return wrote
end
