-- Reads each key of a batch once, and writes each changed key once.
--
-- A cell is {a, b, c, d, since, expires}, where expires is false until the cell
-- has changed. It is stored as five 7-byte words and a 4-byte check.

local stored = call('MGET', unpack(KEYS))
local cells, changed, changes = {}, {}, 0

-- A value that fails the check is not ours. It reads as a new key.
local function decode(key, logs)
  local value, a, b, c, d, since = stored[key], 0, 0, 0, 0, 0
  if value then
    local check
    if #value >= 39 then
      a, b, c, d, since, check = unpack_from('<I7I7I7I7I7I4', value)
    end
    if check ~= (a + b + c + d + since + #value) % 4294967296 then
      value, a, b, c, d, since = false, 0, 0, 0, 0, 0
    end
  end
  if logs then
    return log_open(a, b, c, d, since, value, 40, KEYS[key + 1])
  end
  return {a, b, c, d, since, false}
end

local function load(key, logs)
  local cell = decode(key, logs)
  cells[key] = cell
  return cell
end

local function change(key, cell, expires)
  if not cell[6] then
    changes = changes + 1
    changed[changes] = key
  end
  cell[6] = expires
end

local function write(command, key, ...)
  local reply = redis.pcall(command, key, ...)
  if type(reply) == 'table' and reply.err then
    if not reply.err:find('WRONGTYPE') then
      error(reply.err, 0)
    end
    call('UNLINK', key)
    call(command, key, ...)
  end
end

local function save()
  local last_expires, expiry
  for i = 1, changes do
    local key = changed[i]
    local cell = cells[key]
    local a, b, c, d, since, expires = cell[1], cell[2], cell[3], cell[4], cell[5], cell[6]
    if expires ~= last_expires then
      -- Lua would pass a number on in exponent form.
      last_expires, expiry = expires, string.format('%d', max(now, min(expires, now + horizon)) / 1000 + 1)
    end
    if cell[7] then
      local log, trim = log_close(cell, write, expiry)
      local check = (a + b + c + d + since + (39 + #log)) % 4294967296
      call('SET', KEYS[key], pack('<I7I7I7I7I7I4', a, b, c, d, since, check) .. log, 'PXAT', expiry)
      if trim then
        trim()
      end
    else
      local check = (a + b + c + d + since + 39) % 4294967296
      call('SET', KEYS[key], pack('<I7I7I7I7I7I4', a, b, c, d, since, check), 'PXAT', expiry)
    end
  end
end
